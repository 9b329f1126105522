"""Folder witnesses: what one holds, and whether the log agrees with it.

A folder has the newest checkpoint and the public keys under the same names as the state folder's
own witness, and every checkpoint that it was ever sent under `history`.
"""

import mmap
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, json

from hkos.abi.errors import Unavailable
from hkos.home import Home
from hkos_policies.problems import ConfigError
from hkos_policies.schema import WITNESS_TIMEOUT_S, Audit
from hkos_tcb import disk
from hkos_tcb.chain import Checkpoint, Corrupt, check_signature
from hkos_tcb.store import Store

T = TypeVar("T")

NEWEST, KEYS, HISTORY = "checkpoint.json", "public.key", "history"
LIST = "folders.json"
"""Beside the state folder's own witness, so that `verify` needs no configuration."""


def folders(home: Home) -> list[Path]:
    """Those that the kernel last started with."""
    try:
        return list(map(Path, json.decode((home.witness / LIST).read_bytes(), type=list[str])))
    except FileNotFoundError:
        return []
    except DecodeError:
        raise Corrupt(f"{home.witness / LIST} is damaged; hkos up writes it anew") from None


def admit(home: Home, audit: Audit) -> list[str]:
    """Refuse a log that a witness contradicts. Returns what else the operator should know."""
    notes = []
    for folder in map(Path, audit.folders):
        try:
            within(audit.witness_timeout_s, partial(prepare, folder, home))
            if str(folder) in audit.witness_folders:
                notes += _compare(home, folder, audit.witness_timeout_s)
        except OSError as error:
            notes.append(f"{folder} cannot be used, and the kernel starts without it: {error}")
        except Corrupt as error:
            raise Unavailable(
                f"the witness in {folder} contradicts the log: {error}. Bring back the log that it"
                " saw, or use hkos audit restore; if the folder is another log's, name a new one"
            ) from None
    with suppress(OSError):  # On a full disk, the core says so.
        disk.replace(home.witness / LIST, json.encode(audit.witness_folders))
    return notes


def newest(folder: Path, timeout_s: float = WITNESS_TIMEOUT_S) -> Checkpoint | None:
    """None if it has been sent none. Raises `OSError` if it fails or hangs."""
    return within(timeout_s, partial(read, folder))


def read(folder: Path) -> Checkpoint | None:
    try:
        return json.decode((folder / NEWEST).read_bytes(), type=Checkpoint)
    except FileNotFoundError:
        folder.stat()
        return None
    except ValueError:
        raise Corrupt(f"its {NEWEST} is no checkpoint") from None


def check(home: Home, point: Checkpoint) -> None:
    """That the log has the record that `point` signed. Its chain is the core's to check."""
    store = Store(home)
    head = _head(store.segments(), point.length) if point.length else point.head
    if head is None:
        raise Corrupt(f"it has seen {point.length} records, and the log has fewer")
    if head not in (point.head, _RETIRED):
        raise Corrupt(f"record {point.length} is not the one that it saw")
    keys = store.public_key.read_text().split() if store.public_key.exists() else []
    check_signature(keys, point)


def within(timeout_s: float, work: Callable[[], T]) -> T:
    """A call into a dead mount cannot be cut short, so it is left behind in a thread."""
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 - it is raised in the caller
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(timeout_s)
    if not outcome.done():
        raise TimeoutError(f"no answer in {timeout_s:g} s")
    return outcome.result()


def prepare(folder: Path, home: Home) -> None:
    """Even before its first use, since only what exists can be masked in a sandbox."""
    if folder.resolve().is_relative_to(home.root.resolve()):
        raise ConfigError(f"[audit]: {folder} is inside the state folder; name one outside it")
    folder.mkdir(parents=True, exist_ok=True)


def _compare(home: Home, folder: Path, timeout_s: float) -> list[str]:
    if point := newest(folder, timeout_s):
        check(home, point)
    elif folder in folders(home):
        return [f"the witness in {folder} is empty, though it was in use; is its disk mounted?"]
    return []


_RETIRED = ""


def _head(log: disk.Segments, length: int) -> str | None:
    opening = b'{"seq":%d,"hash":"' % length
    for start in reversed(log.starts):
        if not log.path(start).stat().st_size:
            continue
        with (
            log.path(start).open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text,
        ):
            first = text[:32].removeprefix(b'{"seq":').partition(b",")[0]
            if first.isdigit() and int(first) <= length:
                found = text.rfind(opening)
                if found < 0 or text.find(b"\n", found) < 0:
                    return None
                text.seek(found + len(opening))
                return text.read(64).decode(errors="replace")
    return _RETIRED if log.starts and log.starts[0] else None
