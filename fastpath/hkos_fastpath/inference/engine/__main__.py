"""The worker: `python -m hkos_fastpath.inference.engine FD MODEL [HIDE...]`.

FD is the answering end of a dial line, HIDE names paths that it must not see, and standard input
is a lifeline. It fetches the model, confines itself, and only then reads a prompt. When it has no
model to serve it stays up, so that callers learn why.
"""

import logging
import socket
import sys
from pathlib import Path

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine import lifeline, models
from hkos_fastpath.inference.engine.fetcher import fetch_apart
from hkos_fastpath.inference.engine.switchboard import Switchboard
from hkos_fastpath.inference.engine.worker import confine, insist


def main(line: socket.socket, model: str, hide: list[str]) -> None:
    lifeline.hold()
    switchboard = Switchboard(line)
    folder = insist(switchboard, lambda: fetch_apart(model))
    confine([folder], hide)
    while True:
        insist(switchboard, lambda: serve(switchboard, folder))


def serve(switchboard: Switchboard, folder: Path) -> None:
    """Returns if the pipeline breaks, and raises Unavailable if it does not load."""
    if not models.installed():
        raise Unavailable(f"the embedded engine is not installed. {models.HOW_TO_INSTALL}")
    # Imported once confined, since it starts threads.
    from hkos_fastpath.inference.engine.batch import Batch

    batch = Batch(folder)
    try:
        while True:
            for call, request in switchboard.requests():
                batch.take(call, request)
            if not batch.step():
                switchboard.wait()
    except Unavailable as error:
        logging.error("%s", error)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s engine: %(message)s")
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3:])
