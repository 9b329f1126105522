"""An MCP server in its sandbox. The dialled connection is its standard input and output.

The spawner never reads that connection. It keeps the server's standard error, so that the caller
can dial again and ask what became of it.
"""

import asyncio
import os
import re
import select
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from subprocess import Popen

from msgspec import MsgspecError, Struct, json, structs

from hkos_sandbox import _launch
from hkos_sandbox._census import INTERVAL_S
from hkos_sandbox._plan import Plan, Refused
from hkos_sandbox._reaper import STOP
from hkos_sandbox._sandbox import _with_own_code
from hkos_sandbox.profile import Tool

_TAIL_BYTES = 1000
_CHUNK_BYTES = 1 << 16
_NPX_FLAGS = ("-y", "--yes", "--no", "--no-install", "--offline", "-q", "--quiet", "--")
_PACKAGE = re.compile(r"((?:@\w[\w.-]*/)?\w[\w.-]*)(?:@(.+))?", re.ASCII)


class Server:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._over = asyncio.Event()
        self._ending, self._stderr = "", b""

    @property
    def story(self) -> tuple[str, str]:
        """How it ended, if it has, and the last that it wrote to standard error."""
        return self._ending, self._stderr.decode(errors="replace").strip()

    def stop(self) -> None:
        self._over.set()

    async def run(self, tool: Tool, connection: socket.socket, *, unconfined: bool) -> None:
        """Until it exits, or is stopped, or its caller hangs up."""
        connection.setblocking(True)
        errors, theirs = os.pipe()
        try:
            tool = _runnable(tool)
            plan = Plan(tool.command, _with_own_code(tool)[0], unconfined=unconfined)
            keeper, channel = _launch.begin(plan, connection.fileno(), connection.fileno(), theirs)
        except (Refused, OSError) as error:
            self._ending = str(error)
            os.close(errors)
            return
        finally:
            os.close(theirs)
        os.set_blocking(errors, False)
        with select.epoll() as ends, channel:
            exited = os.pidfd_open(keeper.pid)
            ends.register(exited, select.EPOLLIN)
            ends.register(connection, select.EPOLLRDHUP)
            self._loop.add_reader(ends.fileno(), self.stop)
            self._loop.add_reader(errors, self._hear, errors)
            try:
                await self._over.wait()
            finally:
                self._loop.remove_reader(ends.fileno())
                self._hear(errors)
                self._loop.remove_reader(errors)
                os.close(errors)
                os.close(exited)
                self._end(keeper, channel)
        connection.close()
        while keeper.poll() is None:
            await asyncio.sleep(INTERVAL_S)

    def _hear(self, errors: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(errors, _CHUNK_BYTES):
                self._stderr = (self._stderr + data)[-_TAIL_BYTES:]
            else:
                self._loop.remove_reader(errors)

    def _end(self, keeper: Popen[bytes], channel: socket.socket) -> None:
        if (code := keeper.poll()) is None:
            keeper.send_signal(STOP)
            return
        how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
        self._ending = f"it {how}"
        try:
            with suppress(OSError):
                _launch.confirm(channel.recv(_CHUNK_BYTES, socket.MSG_DONTWAIT))
        except Refused as error:
            self._ending = str(error)


class _Manifest(Struct):
    version: str = ""
    bin: str | dict[str, str] = {}


def _runnable(tool: Tool) -> Tool:
    """Find node, wherever it lives, and do the work of npx, which would want the network."""
    program, *arguments = tool.command
    if program not in ("node", "npx"):
        return tool
    if not (found := shutil.which("node")):
        raise Refused("node is not on the kernel's PATH; install Node.js, and restart the kernel")
    node = Path(found).resolve()
    read = [path for path in (node, node.parent.parent / "lib") if path.exists()]
    if program == "npx":
        while arguments and arguments[0] in _NPX_FLAGS:
            del arguments[0]
        script, code = _installed(arguments[0] if arguments else "", Path(tool.profile.cwd), node)
        arguments[0] = str(script)
        read.append(code)
    profile = structs.replace(tool.profile, read=(*tool.profile.read, *map(str, read)))
    return structs.replace(tool, command=(str(node), *arguments), profile=profile)


def _installed(wanted: str, folder: Path, node: Path) -> tuple[Path, Path]:
    """A package's program, and the folder that holds it and all that it needs."""
    if not (parts := _PACKAGE.fullmatch(wanted)):
        raise Refused('write the command as ["npx", "PACKAGE", …], or run its script with node')
    name, version = parts[1], parts[2] or ""
    local = folder / "node_modules"
    prefixes = [node.parent.parent, *(Path(each).parent for each in os.get_exec_path())]
    for modules in (local, *(p / "lib/node_modules" for p in prefixes if p.is_absolute())):
        package = modules / name
        with suppress(OSError, MsgspecError):
            manifest = json.decode((package / "package.json").read_bytes(), type=_Manifest)
            if re.fullmatch(r"\d+\.\d+\.\d+\S*", version) and version != manifest.version:
                continue
            bins = {"": manifest.bin} if isinstance(manifest.bin, str) else manifest.bin
            if script := bins.get(package.name) or next(iter(bins.values()), None):
                return package / script, local if modules == local else package
    raise Refused(
        f"{wanted} is not installed, and a sandbox has no network to fetch it;"
        f" run npm install --prefix {folder} {wanted}, or npm install --global {wanted}"
    )
