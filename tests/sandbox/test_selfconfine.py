"""A kernel process that confines itself keeps what it needs, and loses the rest."""

import shutil
import socket
from pathlib import Path

import pytest
from msgspec import json

from hkos_sandbox.tiers import Tier
from tests.sandbox import snippets
from tests.sandbox.rig import TIERS, Host
from tests.sandbox.unprivileged import hand_over

KEPT = [
    "open('model/weights').read()",
    "open('state/links/file', 'w'); os.remove('state/links/file')",
    "open('/proc/cpuinfo').read(); open('/proc/self/status').read(); open('/dev/urandom')",
    "open('/dev/null', 'w'); os.listdir('/sys/devices/system/cpu')",
    "import hkos.dial, hkos_sandbox.profile, ssl; ssl.create_default_context()",
    "os.kill(os.getpid(), 0)",
    "import threading; t = threading.Thread(); t.start(); t.join()",
    "a, b = socket.socketpair(); socket.send_fds(a, [b'x'], [0]); socket.recv_fds(b, 1, 1)",
]
FILES = [
    "open('state/key')",
    "os.stat('state/' + sorted({*os.listdir('state'), 'none'} - {'links'})[0])",
    "open('state/new', 'w')",
    "open('secret')",
    "open('model/weights', 'a')",
    "open('model/private/key')",
    "open(f'/proc/{os.getppid()}/cmdline')",
]
CALLS = [
    "subprocess.run(['true'])",
    "os.fork() or os._exit(0)",
    "os.chmod('state/links', 0o700)",
    "os.truncate('state/key', 0)",
    "socket.socket(socket.AF_UNIX)",
    "socket.socketpair(type=socket.SOCK_DGRAM)",
    "os.kill(0, 0)",
]
SCRIPT = """
import json, os, socket, snippets
from concurrent.futures import ThreadPoolExecutor
from hkos_sandbox.selfconfine import restrict_calls, restrict_files

here, means = os.getcwd(), None
if {confined}:
    means = restrict_files(
        read=[here + "/model"],
        write=[here + "/state/links"],
        hide=[here + "/state", here + "/model/private"],
    )
listener, caller = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
listener.bind("state/links/socket"); listener.listen(); caller.connect("state/links/socket")
with ThreadPoolExecutor(1) as older_thread:
    older_thread.submit(int).result()
    assert not {confined} or restrict_calls(network={network})
    listener.accept(); os.remove("state/links/socket")
    print(json.dumps([means, list(older_thread.map(snippets.run, {actions}))]))
"""


@pytest.mark.parametrize("root", [True, False], ids=["root", "user"])
@pytest.mark.parametrize(
    ("abi", "means", "network"),
    [(None, "landlock", True), (1, "landlock", False), (0, "mount namespace", True)],
)
def test_what_is_kept_and_lost(
    folder: Path, root: bool, abi: int | None, means: str, network: bool
) -> None:
    host = Host(root, Tier.FULL if abi == 0 else Tier.NO_NAMESPACES, abi)
    host.require()
    for name in ("state/links", "model/private"):
        (folder / name).mkdir(parents=True)
    for name in ("state/key", "secret", "model/weights", "model/private/key"):
        (folder / name).touch()
    shutil.copy(snippets.__file__, folder)
    if not root:
        hand_over(folder)
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.create_connection(('localhost', {server.getsockname()[1]}))"
        actions = [*KEPT, *FILES, *CALLS, connect]

        def attempt(*, confined: bool) -> tuple[str | None, set[str]]:
            script = SCRIPT.format(confined=confined, network=network, actions=actions)
            used, results = json.decode(host.python(script, cwd=folder))
            return used, {a for a, result in zip(actions, results, strict=True) if result == "done"}

        assert attempt(confined=True) == (means, {*KEPT, connect} if network else set(KEPT))
        assert attempt(confined=False) == (None, set(actions))


def test_it_says_when_there_is_no_means() -> None:
    code = (
        "from hkos_sandbox.selfconfine import *; print(restrict_files(read=[], write=[], hide=[]))"
    )
    assert Host(TIERS[0].root, Tier.NO_NAMESPACES, 0).python(code) == "none"
    code = (
        "import sys, ctypes.util; ctypes.util.find_library = lambda name: None\n"
        "from hkos_sandbox.selfconfine import *; print(restrict_calls(network=False))"
    )
    assert TIERS[0].python(code) == "False"


def test_a_thread_that_would_stay_free_is_refused() -> None:
    code = (
        "import threading, time; from hkos_sandbox.selfconfine import *\n"
        "threading.Thread(target=time.sleep, args=[99], daemon=True).start()\n"
        "restrict_files(read=[], write=[], hide=[])"
    )
    with pytest.raises(AssertionError, match="before any thread starts"):
        TIERS[0].python(code)
