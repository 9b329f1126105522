"""What a record of a call to a model says of the prompt, beside its messages."""

from collections.abc import Callable

from msgspec import Raw, json

from hkos.abi.records import Record
from hkos_fastpath.provenance.history import system_in


def system_prompt(record: Record, plain: Callable[[str], bytes]) -> bytes | None:
    """Raises `Gone`, as `plain` does."""
    if "options" not in record.sealed:
        return None
    system = system_in(json.decode(plain(record.sealed["options"][0]), type=dict[str, Raw]))
    return bytes(system) if system else None
