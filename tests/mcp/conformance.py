"""Runs the official conformance suite against /mcp: `python -m tests.mcp.conformance COMMAND…`.

COMMAND starts the suite. It cannot send a key, so a relay on loopback adds one to each request.
"""

import asyncio
import re
import shutil
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests.mcp.kit import HERE, Desk

# The servers' names give their tools and prompts the names that the suite asks for.
CONFIG = """
[agents.suite]
tools = ["test_*", "json_schema_2020_12_tool"]

[mcp]
test = { command = ["python", "specimens.py"], read = ["./specimens.py"] }
json = { command = ["python", "specimens.py"], read = ["./specimens.py"] }

[tools."test_*"]
effect = "read"
"""


async def run(command, port, key):
    async def copy(source, sink):
        with closing(sink), suppress(ConnectionError):
            while data := await source.read(1 << 16):
                keyed = rb"\g<0>authorization: Bearer %b\r\n" % key.encode()
                sink.write(re.sub(rb"^[A-Z]+ /mcp HTTP/1.1\r\n", keyed, data))

    async def relay(asked, answers):
        answered, asks = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(asked, asks), copy(answered, answers))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/mcp"
        suite = await asyncio.create_subprocess_exec(*command, "--url", url)
        return await suite.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HERE / "specimens.py", folder)
        with Desk(Path(folder), CONFIG) as kernel:
            with kernel.connect(key := kernel.key("suite")) as task:
                task.tools()
            status = asyncio.run(run(sys.argv[1:], urlsplit(kernel.url).port, key))
    sys.exit(status)
