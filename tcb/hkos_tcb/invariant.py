"""Stopping the process when going on would be worse."""


class Halt(SystemExit):
    """No handler swallows this. The supervisor restarts the core, which rebuilds from the log."""


def invariant(holds: bool, name: str) -> None:
    if not holds:
        raise Halt(f'the invariant "{name}" is broken')
