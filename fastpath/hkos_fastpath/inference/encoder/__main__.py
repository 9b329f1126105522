"""The worker: `python -m hkos_fastpath.inference.encoder FD MODEL [HIDE...]`.

It takes its arguments, confines itself and tells of a failure as the engine's worker does.
"""

import logging
import socket
import sys
from pathlib import Path

from msgspec import msgpack

from hkos_fastpath.inference.encoder import files
from hkos_fastpath.inference.engine import lifeline
from hkos_fastpath.inference.engine.messages import Embed, Embedded
from hkos_fastpath.inference.engine.switchboard import Switchboard
from hkos_fastpath.inference.engine.worker import confine, insist


def main(line: socket.socket, model: str, hide: list[str]) -> None:
    lifeline.hold()
    switchboard = Switchboard(line)
    folder = insist(switchboard, lambda: files.fetch_apart(model))
    # In the hub's cache, a model's folder holds only links.
    linked = [(folder / name).resolve() for name in (*files.NEEDED, files.WEIGHTS)]
    confine([folder, *linked], hide)
    serve(switchboard, folder)


def serve(switchboard: Switchboard, folder: Path) -> None:
    # Imported once confined, since it starts threads.
    from hkos_fastpath.inference.encoder.bert import Bert

    bert = insist(switchboard, lambda: Bert(folder))
    while True:
        for call, request in switchboard.requests():
            texts = msgpack.decode(request, type=Embed).texts
            call.send(Embedded([bert.embed(text) for text in texts]))
        switchboard.wait()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s embedder: %(message)s")
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3:])
