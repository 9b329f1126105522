"""What the kernel needs of a model API.

A call takes one of two roads. If the backend speaks the caller's API, it is *relayed*: the request
goes on intact, and the reply comes back intact but for any tool call that is refused. Otherwise it
is *translated*: the caller's API reads it into a `Prompt` and writes the `Reply`, and the backend's
API writes the `Prompt` and reads the `Reply`.

Whatever a caller got wrong, or cannot be translated, raises `Invalid` and names the field.
Whatever a backend got wrong raises `Unavailable`.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from msgspec import Raw, Struct

from hkos.abi.chat import Prompt, Reply, ToolCall
from hkos_fastpath.inference.backend import Progress
from hkos_fastpath.provenance.history import system_in

Judge = Callable[[ToolCall], Awaitable[str | None]]
"""Gives the sentence that refuses a call, or None if the agent may have it. Allowing may charge a
budget, so it is asked exactly once for each call, and only about a call that is complete."""


class Request(Struct):
    """A caller's request, read no deeper than relaying needs."""

    fields: dict[str, Raw]
    """Every top-level field but the history and the tools."""
    history: list[bytes]
    """Each message or input item, as JSON."""
    tools: bytes | None
    model: str
    stream: bool
    max_tokens: int | None
    choices: int
    """How many completions it asks for."""
    prompt_tokens: int
    """An estimate. An image or a file counts as a flat amount, not by its bytes."""
    provider_tools: list[str]
    """The kinds of tool in it that the provider would run, such as `web_search`."""

    @property
    def system(self) -> Raw | None:
        return system_in(self.fields)


class Relay(Protocol):
    """One reply on its way from a backend to a caller of the same API."""

    async def whole(self, body: bytes) -> bytes:
        """The body to send on."""

    async def event(self, data: bytes) -> bytes:
        """Given one server-sent event's data, the framed events that may be sent on now."""

    def end(self) -> bytes:
        """The stream has closed. Raises `Unavailable` if that was before the reply's end."""

    def failure(self, status: int, code: str, message: str) -> bytes:
        """The framed events that end a broken stream."""

    def outcome(self) -> "Outcome":
        """As far as the reply has come. It never raises."""


class Outcome(Struct, frozen=True):
    stop: str
    """As `Reply.stop`, or `cut` if the reply never ended."""
    prompt_tokens: int | None
    """All of them, cached or not. None if the backend did not say."""
    completion_tokens: int | None
    output_bytes: int
    """The size of what the model wrote, from which missing usage is estimated."""
    said: bytes
    """The backend's reply as one JSON body of its API, with any refused call still in it."""
    sent: bytes
    """The same, as the caller got it."""
    round: bytes | None = None
    """Under paging, those two span the rounds so far, and this is the backend's latest reply."""


class Writer(Protocol):
    """One translated reply, in the caller's API. Its tool calls have been judged already."""

    def whole(self, reply: Reply) -> bytes:
        """The reply as one body. After a stream, it has the ids that the stream had."""

    def piece(self, text: str, reasoning: str) -> bytes:
        """Framed events for more of the reply. The first piece also opens the stream."""

    def end(self, reply: Reply) -> bytes:
        """Framed events for all of `reply` that no piece has carried, and for its end."""

    def failure(self, status: int, code: str, message: str) -> bytes: ...


class Reader(Protocol):
    """One reply from a backend, on its way to the internal form."""

    def whole(self, body: bytes) -> None: ...

    def event(self, data: bytes) -> bool:
        """Take one server-sent event's data. True if it was the last."""

    def reply(self) -> Reply: ...


class Api(Protocol):
    """Each is a module or package: `chat`, `responses` and `messages`."""

    PATH: str
    """Under a base that ends in `/v1`, such as `/chat/completions`."""

    def parse(self, body: bytes) -> Request: ...

    def resumes_at(self, request: Request) -> int:
        """How much of the history came before the model's latest turn, or 0 if it has had none."""

    def gist(self, item: bytes) -> str:
        """The text of one item of history, without what clients change as they send it again."""

    def error(self, status: int, code: str, message: str) -> bytes:
        """An error body. `code` is the name of a `KernelError`."""

    def headers(self, key: str | None, caller: Mapping[str, str]) -> dict[str, str]:
        """For the backend: its key, and those of the caller's headers that change the API."""

    def forward(self, request: Request, model: str, max_tokens: int | None) -> bytes:
        """The body to relay. `max_tokens`, if given, is for a request that set none."""

    def is_output(self, data: bytes) -> bool:
        """Whether this server-sent event shows that the backend has read the whole prompt."""

    def relay(self, request: Request, judge: Judge) -> Relay: ...

    def to_prompt(self, request: Request) -> Prompt: ...

    def writer(self, request: Request) -> Writer: ...

    def from_prompt(self, prompt: Prompt, model: str) -> bytes:
        """A body that asks for a stream, with usage."""

    def reader(self, prompt: Prompt, progress: Progress) -> Reader: ...
