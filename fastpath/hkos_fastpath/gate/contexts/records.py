"""A call on a context as the log holds it, so that a rerun can compare it and answer it.

The value of a page in an answer is left out. The `Read` of its key, in the same call, names it.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import json
from msgspec.structs import replace

from hkos.abi.core import Payloads
from hkos.abi.pages import Page
from hkos.abi.syscalls import Syscall
from hkos.abi.syscalls.context import CtxMap, Faulted


def asked(call: Syscall[Any]) -> Payloads:
    """Content is a payload of its own, so that it is stored once with the page made of it."""
    if isinstance(call, CtxMap) and call.value is not None:
        return {"asked": [json.encode(replace(call, value=None))], "value": [call.value]}
    return {"asked": [json.encode(call)]}


def answered(answer: object, sources: Mapping[str, str]) -> Payloads:
    """`sources` has the ledger's key for each page."""
    pages = []
    if isinstance(answer, Page):
        pages = [answer := replace(answer, value=None)]
    elif isinstance(answer, Faulted):
        pages = [replace(page, value=None) for page in answer.pages]
        answer = replace(answer, pages=pages)
    keys = [sources[page.key] for page in pages]
    return {"listing": [json.encode(answer)], "keys": [json.encode(keys)]}
