"""Writes a bundle. It takes the state folder's keys, so it is for the folder's owner."""

import time
from collections.abc import Container, Iterator
from hashlib import sha256
from itertools import chain, islice
from typing import IO

from msgspec import Struct, json

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.home import Home
from hkos_tcb import snapshots
from hkos_tcb.chain import Chain, Corrupt, sign
from hkos_tcb.disk import Segments
from hkos_tcb.store import Store
from hkos_tcb.vault import Vault
from hkos_userland.forensics.bundle import disclosure, lines
from hkos_userland.forensics.bundle.checking import Checked, Proof
from hkos_userland.forensics.bundle.contents import Contents
from hkos_userland.forensics.bundle.inheritance import inherited
from hkos_userland.forensics.bundle.trees import tasks_behind
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.source import Source
from hkos_userland.forensics.view import View
from hkos_userland.forensics.viewer import OWNER

DIGESTS_A_LINE = 4096


def make(home: Home, source: Source, subjects: list[str], file: IO[bytes]) -> Proof:
    """`file` is read back, so nothing is exported that does not verify."""
    store = Store(home)
    point, log = store.checkpoint(), store.segments()
    start = (before := snapshots.load(store, source.retired())).chain
    if start.length != source.retired():
        raise Corrupt("the snapshot that stands for the retired records is unsound")
    tasks = tasks_behind(View(source, OWNER), subjects)
    contents = Contents(source, tasks, before, point.length)
    if not contents.own:
        raise Invalid("no record of this incident is signed yet; try again with the kernel up")
    heritage = inherited(before, contents) if start.length else None
    start, stretch = _after(log, start, next(iter(contents.records)) - 1)
    rotated = (record.event for _, record in source.records(Selection(kinds=("Rotated",))))
    header = lines.Header(
        lines.FORMAT,
        time.time_ns(),
        subjects,
        sorted(tasks),
        store.public_key.read_text().split(),
        [event for event in rotated if isinstance(event, ev.Rotated)],
        start,
        point,
        heritage,
    )
    payloads = disclosure.payloads(source, Vault(home), contents, heritage)
    excerpt = _excerpt(islice(stretch, point.length - start.length), start, contents.records)
    written, held_bytes = sha256(), 0
    for line in chain([header], payloads, excerpt):
        text = line if isinstance(line, bytes) else json.encode(line) + b"\n"
        written.update(text)
        file.write(text)
        held_bytes += 0 if isinstance(line, lines.Omitted) else len(text)
        if held_bytes > lines.MAX_HELD_BYTES or file.tell() > lines.MAX_FILE_BYTES:
            raise Invalid("the incident is too large for a bundle; name fewer tasks, or use jsonl")
    seal = sign(store.signer(), point.length, written.digest(), "bundle")
    file.write(json.encode(lines.Signature(seal)) + b"\n")
    file.seek(0)
    return Checked(file, None, None).proof()


def _excerpt(
    stretch: Iterator[bytes], start: Chain, kept: Container[int]
) -> Iterator[bytes | lines.Omitted]:
    digests: list[bytes] = []
    for seq, line in enumerate(stretch, start.length + 1):
        if digests and (seq in kept or len(digests) == DIGESTS_A_LINE):
            yield lines.Omitted(b"".join(digests))
            digests.clear()
        if seq in kept:
            yield line
        else:
            digests.append(sha256(lines.record_in(line)).digest())
    if digests:
        yield lines.Omitted(b"".join(digests))


class _Place(Struct):
    seq: int
    hash: str


def _after(log: Segments, start: Chain, length: int) -> tuple[Chain, Iterator[bytes]]:
    """The position after `length` records, and the lines that follow. Earlier files go unread."""
    offset, seq = start.offset, start.length + 1
    try:
        if length == start.length:
            return Chain(length, start.head), log.lines(offset)
        for later in (each for each in log.starts if each > offset):
            line = next(log.lines(later), b"")
            if not line.endswith(b"\n") or (first := json.decode(line, type=_Place).seq) > length:
                break
            offset, seq = later, first
        rest = islice(log.lines(offset), length - seq, None)
        return Chain(length, bytes.fromhex(json.decode(next(rest, b""), type=_Place).hash)), rest
    except ValueError:
        raise Corrupt(f"a record up to {length} is changed or missing") from None
