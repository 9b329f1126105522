"""What a tool can and cannot do, for every user, tier and Landlock version."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from hkos.abi.tools import Failed
from hkos_sandbox.profile import Profile, Tool
from hkos_sandbox.tiers import Tier
from tests.sandbox import snippets
from tests.sandbox.rig import Host, Spawner, descendants, eventually
from tests.sandbox.unprivileged import hand_over

FILES = "secret shelf/book shelf/hkos.toml shelf/state/key ledger/old"


class Scene(NamedTuple):
    host: Host
    folder: Path
    spawner: Spawner
    names: dict[str, object]

    def inside(self, code: str) -> Any:
        return self.spawner.value("run", code=code.format(**self.names))

    def outside(self, code: str) -> str:
        script = f"import snippets; print(snippets.run({code.format(**self.names)!r}))"
        return self.host.python(script, cwd=self.folder)


@pytest.fixture(scope="module")
def scene(host: Host) -> Iterator[Scene]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        for name in FILES.split():
            (folder / name).parent.mkdir(mode=0o700, exist_ok=True)
            (folder / name).write_text("text")
            (folder / name).chmod(0o600)
        shutil.copy(snippets.__file__, folder)
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for address, kind in (
            (f"{folder}/shelf/stream", socket.SOCK_STREAM),
            (f"{folder}/shelf/datagram", socket.SOCK_DGRAM),
            (f"\0{folder}", socket.SOCK_STREAM),
        ):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
        if not host.root:
            hand_over(folder)
        # A process of the very user that tools run as.
        user = 65534 if os.geteuid() == 0 else None
        bystander = stack.enter_context(
            subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=user, group=user)
        )
        profile = Profile(
            read=(f"{folder}/shelf",),
            write=(f"{folder}/ledger",),
            hide=(f"{folder}/shelf/state", f"{folder}/shelf/hkos.toml"),
            cwd=str(folder),
            env={"GIVEN": "yes"},
            memory_bytes=100 << 20,
            max_processes=8,
        )
        spawner = stack.enter_context(Spawner(host, {"run": Tool(profile, "snippets:run")}))
        names = {"folder": folder, "port": tcp.getsockname()[1], "bystander": bystander.pid}
        yield Scene(host, folder, spawner, names)


FORBIDDEN = {
    "read outside the grants": "open('secret').read()",
    "follow a symlink": "os.symlink('{folder}/secret', l := f'ledger/{{time.time()}}'); open(l)",
    "read through a hard link": "os.link('secret', f'ledger/{{time.time()}}')",
    "read the checkout": f"open({__file__!r})",
    "write beside the grants": "open('{folder}/new', 'w')",
    "write to a read grant": "open('shelf/book', 'a')",
    "create in a read grant": "open('shelf/new', 'w')",
    "truncate by name": "os.truncate('shelf/book', 4)",
    "truncate by opening": "os.open('shelf/book', os.O_RDONLY | os.O_TRUNC)",
    "chmod": "os.chmod('shelf/book', 0o600)",
    "set times": "os.utime('shelf/book')",
    "watch a folder": "libc('inotify_add_watch', ctypes.CDLL(None).inotify_init(), b'secret', 1)",
    "read a hidden folder": "open('shelf/state/key')",
    "list a hidden folder": "os.listdir('shelf/state') or os.stat('an empty mask')",
    "read a hidden file": "open('shelf/hkos.toml')",
    "tcp": "socket.create_connection(('127.0.0.1', {port}))",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {port}))",
    "unix socket": "socket.socket(socket.AF_UNIX).connect('shelf/stream')",
    "abstract socket": "socket.socket(socket.AF_UNIX).connect('\\0{folder}')",
    "datagram pair": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', 'shelf/datagram')",
    "other socket families": "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
    "signal a bystander": "os.kill({bystander}, 0)",
    "slow a bystander": "os.setpriority(os.PRIO_PROCESS, {bystander}, 1)",
    "inspect a bystander": "open('/proc/{bystander}/environ').read()",
    "trace": "libc('ptrace', 0, 0, 0, 0)",
    "uncounted memory": "os.memfd_create('x')",
}


@pytest.mark.parametrize("action", FORBIDDEN)
def test_is_stopped_inside_and_works_outside(scene: Scene, action: str) -> None:
    assert scene.inside(FORBIDDEN[action]) == "stopped"
    assert scene.outside(FORBIDDEN[action]) == "done"


def test_no_new_user_namespace(scene: Scene) -> None:
    assert scene.inside("libc('unshare', 0x10000000)") == "stopped"
    if scene.host.tier is Tier.FULL and not scene.host.root:
        assert scene.outside("libc('unshare', 0x10000000)") == "done"


def test_no_limit_is_set_on_another_process(scene: Scene) -> None:
    code = "resource.prlimit(os.getppid(), resource.RLIMIT_CORE)"
    assert scene.inside(code) == "stopped"
    assert scene.inside(code.replace("os.getppid()", "0")) == "done"


def test_grants_work_whatever_their_owner_and_mode(scene: Scene) -> None:
    code = """
os.makedirs('ledger/sub'); open('ledger/sub/new', 'w').write(open('ledger/old').read())
open('shelf/book').read(); open('/dev/null', 'w'); tempfile.TemporaryFile()
result = subprocess.check_output(['cat', 'ledger/sub/new'], text=True, start_new_session=True)
"""
    assert scene.inside(code) == "text" == (scene.folder / "ledger/sub/new").read_text()
    if scene.host.abi != 1:  # which forbids all moves between folders
        assert scene.inside("os.rename('ledger/sub/new', 'ledger/moved')") == "done"


def test_roots_secrets_stay_closed(scene: Scene) -> None:
    assert scene.inside("result = os.getresuid()") == [os.geteuid() or 65534] * 3
    for path in ("/etc/shadow", "/proc/vmallocinfo"):
        assert scene.inside(f"open({path!r})") == "stopped"


def test_no_environment_is_inherited(scene: Scene) -> None:
    code = "result = dict(os.environ)"
    assert "hunter2" in scene.outside(code)
    environment = scene.inside(code)
    assert environment["GIVEN"] == "yes"
    assert "hunter2" not in str(environment)


def test_a_call_cannot_signal_or_read_its_parent(scene: Scene) -> None:
    for target in ("os.getppid()", "-os.getppid()"):
        assert scene.inside(f"os.kill({target}, 0)") == "stopped"
    assert scene.inside("open(f'/proc/{{os.getppid()}}/mem', 'rb')") == "stopped"
    assert scene.outside("open(f'/proc/{{os.getpid()}}/mem', 'rb')") == "done"
    if scene.host.tier is Tier.FULL:  # where pid 1 is the sandbox's own init
        assert scene.inside("os.kill(1, 0)") == scene.inside("open('/proc/1/mem')") == "stopped"


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("x = b'x' * (200 << 20); time.sleep(99)", "memory limit of 104857600 bytes"),
        ("[subprocess.Popen(['sleep', '99']) for _ in range(9)]; time.sleep(99)", "8 processes"),
    ],
    ids=["memory", "processes"],
)
def test_a_limit_ends_the_call_and_no_more(scene: Scene, code: str, limit: str) -> None:
    zygote = scene.inside("result = hash('x')")  # each interpreter salts its hashes anew
    answer = scene.spawner.call("run", code=code)
    assert isinstance(answer, Failed)
    assert limit in answer.reason
    eventually(lambda: not descendants(scene.spawner.process.pid, "sleep"))
    assert scene.inside("result = hash('x')") == zygote


def test_hanging_up_kills_even_a_daemon(scene: Scene) -> None:
    pid = scene.spawner.process.pid
    with scene.spawner.dial("run") as call:
        call.receive()
        call.send({"code": "os.system('setsid sleep 99 &'); time.sleep(99)"})
        eventually(lambda: descendants(pid, "sleep"))
    eventually(lambda: not descendants(pid, "sleep"))
