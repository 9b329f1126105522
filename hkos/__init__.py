"""HKOS, a hybrid-kernel runtime for LLM agents. This is the SDK's public face.

Names load on first use, so the kernel's own processes import none of them. Type checkers read
`__init__.pyi`.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "hkos.abi.chat": "Reply ToolCall",
    "hkos.abi.errors": (
        "KernelError ApprovalPending Conflict Denied"
        " InDoubt Invalid OverBudget ToolFailed Unavailable"
    ),
    "hkos.abi.pages": "Page",
    "hkos_userland.sdk.asynchronous": "AsyncTask aconnect",
    "hkos_userland.sdk.blocking": "Task connect",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'hkos' has no attribute {name!r}")
