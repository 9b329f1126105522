"""Makes one reply of several rounds, with no trace of the page-ins in them.

Each round goes through a relay of its own, which allows every call and so only tidies the server's
events. What is left of those goes through the agent's one relay, as if a server had sent it. So
calls are judged, numbered and recorded just as they are without paging.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from msgspec import Raw, json
from msgspec.structs import replace

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis.contract import Api, Judge, Outcome, Relay, Request
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.paging.dialect import Dialect, Told

Keep = Callable[[list[Json], bool, Told], None]
"""Takes a turn as it ends, whether it ends the reply, and what the agent has of earlier ones."""


class Splice(ABC):
    """A `Relay` for each round in turn."""

    dialect: ClassVar[Dialect]

    def __init__(self, api: Api, asked: Request, agents: Relay, tool: str, keep: Keep) -> None:
        self._api, self._asked, self._agents = api, asked, agents
        self._tool, self._keep = tool, keep
        self._rounds, self._ended = 1, False
        self._spent: Json = {}
        """The usage of the rounds before this one."""
        self.over = False
        """Whether this round is known to be the last."""

    def begin(self, *, wary: bool) -> None:
        """`wary` if a page-in is likely, so that what could not be taken back must wait."""
        if self._ended:  # Or else it is the first, or the server refused it and it is sent again.
            self._spent = summed(self._spent, self._reply().get("usage") or {})
            self._rounds += 1
        self._wary, self._ended = wary, False
        counted = self._asked.fields | {"stream_options": Raw(b'{"include_usage":true}')}
        self._round = self._relay(replace(self._asked, fields=counted), _allow)

    async def whole(self, body: bytes) -> bytes:
        await self._round.whole(body)
        reply = self._end_round()
        if not self.over:
            return b""
        merged = self._merged(reply)
        if self._spent:
            merged["usage"] = summed(self._spent, reply.get("usage") or {})
        return await self._agents.whole(body if merged == reply else json.encode(merged))

    async def event(self, data: bytes) -> bytes:
        out = []
        for frame in (await self._round.event(data)).split(b"\n\n")[:-1]:
            lines = [line[6:] for line in frame.split(b"\n") if line.startswith(b"data: ")]
            if lines != [b"[DONE]"]:
                out += self._take(json.decode(b"\n".join(lines)))
        return b"".join([await self._agents.event(json.encode(event)) for event in out])

    def end(self) -> bytes:
        self._round.end()
        return self._agents.end() if self.over else b""

    def failure(self, status: int, code: str, message: str) -> bytes:
        return self._agents.failure(status, code, message)

    def outcome(self) -> Outcome:
        """This round's work, with the agent's reply as far as it has come."""
        own, agents = self._round.outcome(), self._agents.outcome()
        stop = agents.stop if self.over else own.stop
        return replace(own, stop=stop, said=agents.said, sent=agents.sent, round=own.said)

    def _relay(self, request: Request, judge: Judge) -> Relay:
        return self._api.relay(request, judge)

    def _end_round(self) -> Json:
        """It ends the reply unless it only pages in."""
        reply = self._reply()
        if not self._ended:
            self._ended, turn = True, self._turn(reply)
            only_pages = {call.name for call in self.dialect.calls(turn)} == {self._tool}
            self.over = not (only_pages and self._round.outcome().stop == "tools")
            self._keep(turn, self.over, self._told(reply))
        return reply

    def _reply(self) -> Json:
        return json.decode(self._round.outcome().sent, type=Json)

    def _turn(self, reply: Json) -> list[Json]:
        return self.dialect.turn(reply)

    def _is_page_in(self, piece: Json) -> bool:
        call = self.dialect.call(piece)
        return bool(call and call.name == self._tool)

    def _field(self, *path: str) -> Any:
        """Something in the agent's request, or None."""
        value = json.decode(self._asked.fields.get(path[0], b"null"))
        for name in path[1:]:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    @abstractmethod
    def _take(self, event: Json) -> list[Json]:
        """The events that may go on now. It calls `_end_round` at the one that ends a round."""

    @abstractmethod
    def _merged(self, reply: Json) -> Json:
        """The body for the agent, if it did not ask for a stream and this is the last round's."""

    @abstractmethod
    def _told(self, reply: Json) -> Told:
        """Called once for each round, as it ends in `reply`."""


class BlockSplice(Splice):
    """For the two APIs whose replies are a row of blocks.

    Signed reasoning is valid only with what the model wrote after it. So it waits for that, and is
    left out if that is a page-in.
    """

    BLOCKS: ClassVar[str]
    INDEX: ClassVar[str]
    """The fields that hold a body's blocks, and an event's place among them."""

    def __init__(self, api: Api, asked: Request, agents: Relay, tool: str, keep: Keep) -> None:
        super().__init__(api, asked, agents, tool, keep)
        self._opened: dict[tuple[int, int], Json] = {}
        self._whole: dict[tuple[int, int], Json] = {}
        self._numbers: dict[tuple[int, int], int] = {}
        """For each block that the agent has, by its round and its index there."""
        self._held: list[tuple[tuple[int, int], Json]] = []

    def _of_block(self, event: Json, opens: Json | None) -> list[Json]:
        key = self._rounds, event[self.INDEX]
        block = self._opened.setdefault(key, opens or {})
        if self._is_page_in(block):
            return []
        if key in self._numbers:
            return [event | {self.INDEX: self._numbers[key]}]
        if thinks := self._is_reasoning(block):
            self._held = [each for each in self._held if each[0][0] == self._rounds]
        self._held.append((key, event))
        waits = self._wary and (thinks or self._is_structured()) and not self.dialect.call(block)
        return [] if waits else self._flush()

    def _flush(self) -> list[Json]:
        held, self._held = self._held, []
        return [
            event | {self.INDEX: self._numbers.setdefault(key, len(self._numbers))}
            for key, event in held
        ]

    def _told(self, reply: Json) -> Told:
        self._whole |= {(self._rounds, n): block for n, block in enumerate(reply[self.BLOCKS])}
        sent = dict.fromkeys([*self._numbers, *(key for key, _ in self._held)])
        return [self._mark(self._whole[key]) for key in sent if key[0] < self._rounds]

    @abstractmethod
    def _mark(self, block: Json) -> tuple[str, str]:
        """By which it is known when the agent sends it back."""

    @abstractmethod
    def _is_reasoning(self, block: Json) -> bool: ...

    @abstractmethod
    def _is_structured(self) -> bool:
        """Whether the reply's text must be JSON, which a remark before a page-in would spoil."""


def summed(earlier: Json, latest: Json) -> Json:
    total = earlier | {name: value for name, value in latest.items() if value is not None}
    for name in earlier.keys() & latest.keys():
        match earlier[name], latest[name]:
            case dict() as one, dict() as other:
                total[name] = summed(one, other)
            case (int() | float() as one, int() | float() as other) if type(one) is not bool:
                total[name] = one + other
    return latest | total


async def _allow(_: ToolCall) -> None:
    return None
