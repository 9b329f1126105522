"""Connections for processes that may not open sockets.

The supervisor makes a *line*, a packet socket pair, and keeps both ends open. A caller dials by
sending one end of a fresh stream pair down it, with a note. So a call placed while the other side
restarts simply waits, and neither side needs a path, `socket` or `connect`.
"""

import socket

MAX_NOTE_BYTES = 4096


def make_line() -> tuple[socket.socket, socket.socket]:
    """The calling end and the answering end."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def dial(line: socket.socket, note: bytes) -> socket.socket:
    """Raises BlockingIOError if the line is non-blocking and too many calls are unanswered."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            socket.send_fds(line, [note], [theirs.fileno()])
        except OSError:
            ours.close()
            raise
    return ours


def answer(line: socket.socket) -> tuple[bytes, socket.socket | None]:
    """The next note and its connection. The note is empty once every caller has gone."""
    note, fds, _, _ = socket.recv_fds(line, MAX_NOTE_BYTES, 1)
    if not fds:
        return note, None
    connection = socket.socket(fileno=fds[0])
    connection.set_inheritable(False)
    return note, connection
