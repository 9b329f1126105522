"""The commands of `hkos audit` that look after the log."""

from hkos.cli.options.common import Declare


def declare(command: Declare) -> None:
    pass
