"""How each server that has been used is faring, in a file for `hkos status`."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from msgspec import MsgspecError, Struct, json

from hkos.home import Home

MAX_BYTES = 4 << 20


class Report(Struct, frozen=True):
    name: str
    domain: str
    up: bool
    cause: str
    """Why it is not. This quotes the server, so it is untrusted."""


class Health:
    def __init__(self, home: Home) -> None:
        self._file = _file(home)
        self._reports: dict[tuple[str, str], Report] = {}
        self._file.unlink(missing_ok=True)

    def note(self, report: Report) -> None:
        if self._reports.get(key := (report.name, report.domain)) == report:
            return
        self._reports[key] = report
        try:
            draft = self._file.with_suffix(".new")
            draft.write_bytes(json.encode([self._reports[key] for key in sorted(self._reports)]))
            draft.replace(self._file)
        except OSError as error:
            logging.warning("hkos status will be out of date on MCP servers: %s", error)


def read(home: Home) -> list[Report]:
    """The fast path writes the file, and is trusted less than whoever reads it."""
    with suppress(OSError, MsgspecError, UnicodeError):
        descriptor = os.open(_file(home), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with os.fdopen(descriptor, "rb") as file:
            return json.decode(file.read(MAX_BYTES) or b"", type=list[Report])
    return []


def _file(home: Home) -> Path:
    return home.links / "mcp.json"
