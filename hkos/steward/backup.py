"""A backup: the state folder's durable parts, as one gzipped tar file."""

import gzip
import io
import re
import tarfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from msgspec import Struct, json

from hkos.abi.errors import Invalid
from hkos.abi.records import FORMAT
from hkos.home import Home
from hkos.steward import orders, sparse
from hkos_userland.forensics.verification import verify

PARTS = "witness", "audit", "snapshots", "payloads", "keys"
"""In the reverse of the order in which the core writes. So whatever one part names, the parts that
are copied after it have, even with the kernel running."""
MANIFEST = "backup.json"

_MEMBER = re.compile(rf"({'|'.join(PARTS)})/\w[\w.-]*", re.ASCII)


class Manifest(Struct, frozen=True):
    format: int
    at_ns: int
    home: str
    records: int
    """It has at least these. With the kernel up, it may have a few more."""


def write(home: Home, file: IO[bytes]) -> Manifest:
    """The caller is `orders.alone`. A log that could not be restored is refused."""
    orders.flush(home)
    records = verify(home, any_key=True).records
    manifest = Manifest(FORMAT, time.time_ns(), str(home.root), records)
    with (
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as packed,
        tarfile.open(fileobj=packed, mode="w", copybufsize=sparse.CHUNK_BYTES) as tar,  # type: ignore[call-overload]
    ):
        _add(tar, MANIFEST, io.BytesIO(json.encode(manifest)))
        for part in PARTS:
            for path in sorted((home.root / part).glob("*")):
                if _MEMBER.fullmatch(name := f"{part}/{path.name}") and path.suffix != ".new":
                    with path.open("rb") as source:
                        _add(tar, name, source)
    return manifest


def unpack(file: IO[bytes], folder: Path) -> Manifest:
    """Only plain files of the known parts are taken, so nothing lands outside `folder`."""
    for part in PARTS:
        (folder / part).mkdir(0o700, parents=True)
    try:
        with gzip.GzipFile(fileobj=file) as packed, tarfile.open(fileobj=packed, mode="r|") as tar:
            manifest = None
            for member in tar:
                known = _MEMBER.fullmatch(member.name) if manifest else member.name == MANIFEST
                if not (known and member.isfile() and (content := tar.extractfile(member))):
                    raise ValueError(f"it holds {member.name!r}")
                if manifest:
                    sparse.write(folder / member.name, member.size, _pieces(content))
                else:
                    manifest = json.decode(content.read(1 << 16), type=Manifest)
            while packed.read(sparse.CHUNK_BYTES):
                pass  # The checksum is at the very end.
        if not manifest:
            raise ValueError("it is empty")
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise Invalid(f"this is no backup of HKOS's, or it is damaged: {error}") from None
    if manifest.format > FORMAT:
        raise Invalid(f"the backup has format {manifest.format}; upgrade HKOS to restore it")
    return manifest


def _add(tar: tarfile.TarFile, name: str, source: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = source.seek(0, io.SEEK_END), 0o600, int(time.time())
    source.seek(0)
    tar.addfile(member, source)


def _pieces(content: IO[bytes]) -> Iterator[sparse.Piece]:
    offset = 0
    while data := content.read(sparse.CHUNK_BYTES):
        yield offset, data
        offset += len(data)
