"""`hkos reload`."""

import socket
import sys
from argparse import Namespace
from pathlib import Path

from msgspec import msgpack

from hkos import wire
from hkos.abi.errors import Unavailable
from hkos.address import address
from hkos.home import Home
from hkos.operator import inside, not_running
from hkos.supervisor import status
from hkos_fastpath.context.paging.trial import check_policies
from hkos_policies import loader, people, policy
from hkos_policies.problems import ConfigError

ANSWER_S = 90


def reload(options: Namespace) -> None:
    if not (running := status.read(home := inside(Home.find(), "reload its kernel"))):
        raise not_running(home)
    path = Path(options.config or running.config or "hkos.toml").resolve()
    try:
        config = loader.load(path)
        check_policies(config)
    except ConfigError as error:
        raise ConfigError(f"{error}\nThe old policy stays in force.") from None
    if objection := _ask(home, msgpack.encode((config, str(path)))):
        raise ConfigError(f"{path}: {objection}\nThe old policy stays in force.")
    for warning in policy.warnings(config):
        print("warning:", warning, file=sys.stderr)
    if running.shared and not people.serves_others(config):
        note = "no other user is named now, but only a restart makes the kernel's sockets private"
        print("note:", note, file=sys.stderr)
    print(f"{path} is in force.")


def _ask(home: Home, request: bytes) -> str:
    with socket.socket(socket.AF_UNIX) as stream, address(home.run / status.RELOAD_SOCKET) as name:
        stream.settimeout(ANSWER_S)
        stream.connect(name)
        stream.sendall(wire.frame(request))
        for answer in wire.Frames().feed(stream.makefile("rb").read()):
            return msgpack.decode(answer, type=str)
    raise Unavailable("the supervisor went away before it answered; see hkos status")
