"""What provenance says of one call. The gate finds it live, and forensics again from the log."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hkos.abi.origins import Origin
from hkos.abi.tasks import UNTRUSTED
from hkos_fastpath.provenance.sources import Sources

GUEST_S = 600
"""How long a conversation that the core has not heard of counts as open."""
MAX_SEARCHED_TASKS = 256


class Finding(NamedTuple):
    origins: list[Origin]
    """Those that are not trusted come first."""
    labels: set[str]

    @property
    def untraced(self) -> bool:
        return UNTRUSTED in self.labels and bool(self.origins) and not self.origins[0].trusted


def find(own: Sources, others: Sequence[Sources], tool: str, args: dict[str, Any]) -> Finding:
    """`others` are the tasks that the call might as well have come from, the latest last."""
    labels = own.labels.union(*(other.labels for other in others))
    origins = own.trace(tool, args)
    if origins and others:
        recent = reversed(others[-MAX_SEARCHED_TASKS:])
        found = zip(origins, *(other.trace(tool, args) for other in recent), strict=True)
        origins = [_weigh(mine, elsewhere) for mine, *elsewhere in found]
    return Finding(sorted(origins, key=lambda origin: origin.trusted), labels)


def _weigh(mine: Origin, elsewhere: Iterable[Origin]) -> Origin:
    """One task's user cannot vouch for what another task first read from a stranger.

    The pooled task's own results are repeated in the conversations, so those count by their time.
    """
    seen = [origin for origin in elsewhere if origin.source != "nowhere"]
    if doubted := next((origin for origin in seen if not origin.trusted), None):
        return doubted
    # Call ids count up, so the shorter or lesser is the earlier.
    known = [*seen, mine] if mine.source != "nowhere" else seen
    return min(known, key=lambda origin: (len(origin.call), origin.call), default=mine)
