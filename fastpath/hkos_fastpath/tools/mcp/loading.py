"""Importing what needs the MCP SDK, which takes a second and tens of megabytes."""

import asyncio
import threading
from importlib import import_module

_importing = threading.Lock()  # two threads in one cycle of imports would see half-made modules
_loaded: set[str] = set()


async def load(module: str) -> None:
    """Import it in a thread, so that the event loop goes on serving."""
    if module not in _loaded:
        await asyncio.to_thread(_import, module)


def _import(module: str) -> None:
    with _importing:
        import_module(module)
        _loaded.add(module)
