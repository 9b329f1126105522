"""One HTTP request and its answer."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from hkos.abi.errors import KernelError
from hkos_fastpath.calls import RATE_LIMITED
from hkos_fastpath.gate.http.server import Connection

MAX_BODY_BYTES = 32 << 20
MAX_BODY_VALUES = 1_000_000

_STATUS = {"Invalid": 400, "OverBudget": 402, "Denied": 403}
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Rejected(KernelError):
    """A refusal that HTTP has a status of its own for."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def status_of(error: KernelError) -> tuple[int, str]:
    """The HTTP status and the code. No client library retries 400, 402 or 403."""
    if isinstance(error, Rejected):
        return error.status, error.code
    code = type(error).__name__
    return _STATUS.get(code, 429 if error.id == RATE_LIMITED else 503), code


class Exchange:
    __slots__ = ("begun", "connection", "headers", "receive", "scope", "send")

    def __init__(
        self,
        scope: dict[str, Any],
        receive: Callable[[], Awaitable[dict[str, Any]]],
        send: Callable[[dict[str, Any]], Awaitable[None]],
    ) -> None:
        self.scope, self.receive, self.send = scope, receive, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.connection: Connection = scope["state"]["connection"]
        self.begun = False

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def key(self) -> str:
        scheme, _, bearer = self.header(b"authorization").partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        # A client may also send a provider's key that it found in its environment.
        return bearer if bearer.startswith("hkos-") else self.header(b"x-api-key") or bearer

    async def body(self) -> bytes:
        if self.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Rejected(415, "Invalid", "content-encoding is not supported; send plain JSON")
        # uvicorn stops reading at 64 KB, so whatever is whole by now is within the limit.
        if (whole := self.connection.whole_body()) is not None:
            return whole
        chunks, size = [], 0
        while int(self.headers.get(b"content-length", 0)) <= MAX_BODY_BYTES:
            message = await self.receive()
            chunks.append(message.get("body", b""))
            if (size := size + len(chunks[-1])) > MAX_BODY_BYTES:
                break
            if not message.get("more_body"):
                return _bounded(b"".join(chunks))
        raise Rejected(413, "Invalid", f"the body is past the limit of {MAX_BODY_BYTES} bytes")

    async def reply(
        self, status: int, body: bytes, headers: Mapping[str, str] | None = None
    ) -> None:
        self.begun = True
        usual = status == 200 and not headers and self.scope["method"] == "POST"
        if usual and self.connection.reply_at_once(body):
            return
        fields = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if headers:
            fields += [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": fields})
        await self.send({"type": "http.response.body", "body": body})

    async def stream(self, events: bytes, *, last: bool = False) -> None:
        """Waits while the client is behind. Until there are events, a status can still be set."""
        if not (events or last):
            return
        if not self.begun:
            self.begun = True
            await self.send({"type": "http.response.start", "status": 200, "headers": _STREAM})
        await self.send({"type": "http.response.body", "body": events, "more_body": not last})


def _bounded(body: bytes) -> bytes:
    """Decoding costs time and memory by the value. This errs high, by the marks inside strings."""
    if len(body) > MAX_BODY_VALUES and sum(map(body.count, b",[{")) > MAX_BODY_VALUES:
        raise Rejected(413, "Invalid", f"the body is past the limit of {MAX_BODY_VALUES} values")
    return body
