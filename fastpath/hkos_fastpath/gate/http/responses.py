"""What `previous_response_id` refers to.

The kernel keeps these, and sends backends the whole history. A provider's own store would be
shared by every team behind one key, hide the history from budgets and the log, and still hold the
calls that were refused.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any

from msgspec import Raw, Struct, json

from hkos.abi.chat import MAX_MESSAGES
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.gate.http.exchange import MAX_BODY_BYTES, Rejected
from hkos_fastpath.inference.backend import estimate_tokens

BYTES_PER_AGENT = 128 << 20
ITEM_BYTES = 64


class _Response(Struct):
    id: Any = None
    output: list[Raw] | None = None


@dataclass(frozen=True, slots=True)
class _Kept:
    items: list[bytes]
    tokens: int


class Responses:
    def __init__(self) -> None:
        self._kept: dict[str, OrderedDict[str, _Kept]] = defaultdict(OrderedDict)
        self._bytes: dict[str, int] = defaultdict(int)

    def expand(self, agent: str, request: Request) -> None:
        """Put the history that `request` refers to in front of its own."""
        id = json.decode(request.fields.pop("previous_response_id", b"null"))
        if id is None:
            return
        if not isinstance(id, str) or (kept := self._kept[agent].get(id)) is None:
            raise Rejected(
                400,
                "previous_response_not_found",
                "previous_response_id names no response that the kernel holds for this agent, as"
                " after a restart; send the whole history as input",
            )
        request.history[:0] = kept.items
        request.prompt_tokens += kept.tokens
        if len(request.history) > MAX_MESSAGES or sum(map(len, request.history)) > MAX_BODY_BYTES:
            raise Rejected(
                413, "Invalid", "this chain of responses is past the limits on a request"
            )

    def keep(self, agent: str, request: Request, sent: bytes) -> None:
        response, kept = json.decode(sent, type=_Response), self._kept[agent]
        unwanted = bytes(request.fields.get("store", b"")) == b"false"
        if unwanted or not isinstance(response.id, str) or response.id in kept:
            return
        output = [bytes(item) for item in response.output or ()]
        # The tools and instructions are not carried over, so neither are their tokens.
        anew = len(request.tools or b"") + len(request.fields.get("instructions", b""))
        tokens = (
            request.prompt_tokens - estimate_tokens(anew) + estimate_tokens(sum(map(len, output)))
        )
        kept[response.id] = _Kept([*map(bytes, request.history), *output], max(tokens, 0))
        self._bytes[agent] += _size(kept[response.id])
        while self._bytes[agent] > BYTES_PER_AGENT:
            self._bytes[agent] -= _size(kept.popitem(last=False)[1])


def _size(kept: _Kept) -> int:
    # An item is counted in every response that shares it, since any of them may be the last.
    return sum(map(len, kept.items)) + ITEM_BYTES * len(kept.items)
