"""A call in the form in which it is compared, and a recorded call with its answer."""

from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from msgspec import json

from hkos.abi.core import Payloads
from hkos.abi.errors import ApprovalPending, Refusal
from hkos.abi.records import Inferred, Record

Kind = Literal[
    "infer", "call", "read", "write", "checkpoint", "restore", "fork", "list", "connect", "context"
]


@dataclass(frozen=True, slots=True)
class Call:
    """What is empty or left out is not known, and so cannot differ."""

    kind: Kind
    name: str = ""
    """The model, tool, key, checkpoint, listing or host."""
    parts: Payloads = field(default_factory=dict)

    @classmethod
    def of(cls, kind: Kind, name: str = "", /, **parts: list[bytes]) -> "Call":
        return cls(kind, name, {part: list(map(_canonical, each)) for part, each in parts.items()})

    @classmethod
    def to_model(cls, name: str, api: str, payloads: Payloads) -> "Call":
        """`api` is that of a relayed call."""
        parts = {part: payloads.get(part, []) for part in ("options", "tools", "prompt")}
        if api in ("embeddings", "messages/count_tokens"):
            # The kernel had put in the server's name for the model.
            parts["prompt"] = [_without("model", body) for body in parts["prompt"]]
        elif api == "chat":
            parts["prompt"] = list(map(_however_streamed, parts["prompt"]))
        elif api == "responses":
            # The item that stands for a refused call gets a new id each time.
            parts["prompt"] = [_without("id", item) for item in parts["prompt"]]
        return cls.of("infer", name, api=[json.encode(api or "translated")], **parts)

    def matches(self, other: "Call") -> bool:
        return (
            self.kind == other.kind
            and (self.name == other.name or not (self.name and other.name))
            and all(other.parts.get(part, each) == each for part, each in self.parts.items())
        )


@dataclass(eq=False, slots=True)
class Step:
    call: Call
    seq: int
    """The number of its first record."""
    record: Record
    """The one that holds its answer."""
    payloads: Payloads
    """Those of that record."""
    rounds: list[Inferred] = field(default_factory=list)
    """A model that pages in is asked several times for one reply."""
    reads: dict[tuple[str, int], Payloads] = field(default_factory=dict)
    """For a listing of memory, those of each key and version that it read."""
    refusal: Refusal | None = None
    cut: bool = False
    """Its answer never ended: the caller left, or the kernel died."""
    gone: str = ""
    """Why a payload that it needs cannot be opened."""
    number: int = 0
    """Its place in the order in which calls entered the gate, from 1."""
    began_ns: int = 0
    ended_ns: int = 0
    """The times of its first and last records."""
    entered_ns: int = 0
    """It had entered the gate by then."""
    took_s: float = 0
    """From the answer before it to its first record."""

    @property
    def held(self) -> bool:
        return bool(self.refusal and self.refusal.code == ApprovalPending.__name__)

    def payload(self, name: str) -> bytes:
        return self.payloads[name][0]


@cache
def _canonical(text: bytes) -> bytes:
    """The cache also lets all the prompts that repeat a message share it."""
    try:
        return json.encode(json.decode(text), order="sorted")
    except (ValueError, RecursionError):
        return json.encode(text.decode(errors="replace"))


@cache
def _however_streamed(message: bytes) -> bytes:
    """A client builds the model's turn from a stream, whose exact pieces are not in the log."""
    fields = json.decode(_canonical(message))
    if not isinstance(fields, dict) or fields.get("role", "assistant") != "assistant":
        return message
    thought = fields.pop("reasoning", None)
    fields |= {"role": "assistant", "reasoning_content": fields.get("reasoning_content") or thought}
    return json.encode({name: value for name, value in fields.items() if value})


@cache
def _without(name: str, text: bytes) -> bytes:
    fields = json.decode(_canonical(text))
    if not isinstance(fields, dict):
        return text
    return json.encode({each: value for each, value in fields.items() if each != name})
