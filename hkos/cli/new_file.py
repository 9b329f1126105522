"""Where an export or a backup goes: a private file that appears whole, or standard output."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from hkos.abi.errors import Invalid


@contextmanager
def created(path: Path | None) -> Iterator[IO[bytes]]:
    if path is None:
        yield sys.stdout.buffer
        return
    taken = Invalid(f"{path} exists already; remove it, or choose another name")
    if os.path.lexists(path):
        raise taken
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise Invalid(f"{path.parent} is not a folder that you can write to; choose another")
    with NamedTemporaryFile(dir=path.parent, prefix=".hkos-draft-", delete=False) as draft:
        try:
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
            _publish(Path(draft.name), path)
        except FileExistsError:
            raise taken from None
        finally:
            Path(draft.name).unlink(missing_ok=True)


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # Unlike a rename, it never replaces.
    except OSError:  # A memory stick has no links.
        path.touch(0o600, exist_ok=False)
        draft.replace(path)
