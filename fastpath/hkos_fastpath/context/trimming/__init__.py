"""Which tool results a model is shown in full, what stands in for the rest, and how it asks.

All of it is pure, and knows no model API. The gateway brings each request here as a `Conversation`.
"""

from hkos_fastpath.context.trimming.conversation import (
    Called,
    Conversation,
    Entry,
    Result,
    Said,
    tokens_of,
)
from hkos_fastpath.context.trimming.planning import plan
from hkos_fastpath.context.trimming.reading import DESCRIPTION, PARAMETERS, PagedIn, page_in

__all__ = [
    "DESCRIPTION",
    "PARAMETERS",
    "Called",
    "Conversation",
    "Entry",
    "PagedIn",
    "Result",
    "Said",
    "page_in",
    "plan",
    "tokens_of",
]
