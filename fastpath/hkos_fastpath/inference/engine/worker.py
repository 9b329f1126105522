"""What the engine's worker and the embedding model's have in common."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine.messages import Refused
from hkos_fastpath.inference.engine.switchboard import Switchboard
from hkos_sandbox import selfconfine

T = TypeVar("T")

RETRY_S = 30


def confine(model: list[Path], hide: list[str]) -> None:
    files = selfconfine.restrict_files(read=list(map(str, model)), write=[], hide=hide)
    if not selfconfine.restrict_calls(network=False) or files == "none":
        logging.warning("this host cannot fully confine the engine; see hkos doctor")


def insist(switchboard: Switchboard, attempt: Callable[[], T]) -> T:
    """Try until it works. Meanwhile, callers learn why it does not."""
    while True:
        try:
            return attempt()
        except Unavailable as error:
            _refuse(switchboard, error)


def _refuse(switchboard: Switchboard, error: Unavailable) -> None:
    """Answer with `error` until a call comes late enough to deserve another attempt."""
    logging.error("%s", error)
    retry_at = time.monotonic() + RETRY_S
    while True:
        switchboard.wait()
        if time.monotonic() >= retry_at:
            return
        for call, _ in switchboard.requests():
            call.send(Refused(error.refusal()))
