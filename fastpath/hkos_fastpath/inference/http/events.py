"""Server-sent events."""

import codecs


class Events:
    """Cuts a stream of server-sent events into the data of each. It does no I/O."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        # A CR ends a line by itself, so the LF of a pair that was split must not end another.
        split_pair = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r") if chunk else self._after_cr
        events = []
        for piece in chunk[split_pair:].splitlines(keepends=True):
            self._line += piece
            if not piece.endswith((b"\r", b"\n")):
                break
            line = bytes(self._line).rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
            self._line.clear()
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events
