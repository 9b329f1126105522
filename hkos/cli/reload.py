"""`hkos reload`."""

import socket
import sys
from argparse import Namespace
from pathlib import Path

from msgspec import msgpack

from hkos import wire
from hkos.abi.errors import Unavailable
from hkos.home import Home, address
from hkos.operator import not_running
from hkos.supervisor import status
from hkos_policies import loader, policy
from hkos_policies.problems import ConfigError

ANSWER_S = 90


def reload(options: Namespace) -> None:
    if not (running := status.read(home := Home.find())):
        raise not_running(home)
    path = Path(options.config or running.config or "hkos.toml").resolve()
    try:
        config = loader.load(path)
    except ConfigError as error:
        raise ConfigError(f"{error}\nThe old policy stays in force.") from None
    if refused := _ask(home, msgpack.encode((config, str(path)))):
        raise ConfigError(
            f"{path}: only a restart can change {', '.join(refused)}; run hkos down, then hkos up"
            "\nThe old policy stays in force."
        )
    for warning in policy.warnings(config):
        print("warning:", warning, file=sys.stderr)
    print(f"{path} is in force.")


def _ask(home: Home, request: bytes) -> list[str]:
    with socket.socket(socket.AF_UNIX) as stream, address(home.run / status.RELOAD_SOCKET) as name:
        stream.settimeout(ANSWER_S)
        stream.connect(name)
        stream.sendall(wire.frame(request))
        for answer in wire.Frames().feed(stream.makefile("rb").read()):
            return msgpack.decode(answer, type=list[str])
    raise Unavailable("the supervisor went away before it answered; see hkos status")
