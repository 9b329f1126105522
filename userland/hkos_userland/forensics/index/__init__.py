"""Finds records without reading the log.

The log is indexed in chunks of a few thousand records, which never change once they are full. The
index is believed only as far as it can be checked. A chunk counts if it begins where the last one
ended and its last line is in the log, for that line's hash stands for all before it. Each column
has a checksum, and each line a digest. Whatever is missing or fails is scanned again from the log.
So there is one way to build the index, to extend it, to repair it and to do without it.
"""

from hkos.home import Home
from hkos_userland.forensics.index.search import Index


def catch_up(home: Home) -> int:
    """Index all that is new, drop what is stale, and count the records. Raises `Corrupt`."""
    return Index(home).length()
