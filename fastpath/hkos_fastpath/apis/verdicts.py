"""Puts tool calls before the judge, so that every road gives one verdict in the same words."""

import json as stdlib_json
from collections.abc import Iterable

from msgspec import json
from msgspec.structs import replace

from hkos.abi.chat import RefusedCall, Reply, ToolCall
from hkos_fastpath.apis.contract import Judge
from hkos_fastpath.apis.decoding import Json, as_object, dumps
from hkos_fastpath.apis.wording import explanation

NOT_AN_OBJECT = "its arguments are not a JSON object"


async def judged(reply: Reply, judge: Judge) -> Reply:
    """The reply as the agent may have it."""
    return ruled(reply, [await verdict(call, judge) for call in reply.tool_calls])


async def verdict(call: ToolCall, judge: Judge) -> ToolCall | RefusedCall:
    """The call to send on, which is the very one that the judge saw, or its refusal."""
    if _repeats_a_key(call.arguments) and (arguments := as_object(call.arguments)) is not None:
        call = replace(call, arguments=dumps(arguments))
    reason = await judge(call)
    return call if reason is None else RefusedCall(call, reason)


def ruled(reply: Reply, verdicts: Iterable[ToolCall | RefusedCall]) -> Reply:
    calls, refused = sorted_out(verdicts)
    return replace(
        reply,
        text=reply.text + explanation(refused, after_text=bool(reply.text)),
        tool_calls=calls,
        stop="end" if refused and not calls else reply.stop,
        refused=reply.refused + refused,
    )


def sorted_out(
    verdicts: Iterable[ToolCall | RefusedCall],
) -> tuple[list[ToolCall], list[RefusedCall]]:
    given = list(verdicts)
    calls = [each for each in given if isinstance(each, ToolCall)]
    return calls, [each for each in given if isinstance(each, RefusedCall)]


def amended(body: bytes, reply: Json) -> bytes:
    """`reply` as bytes: the backend's own, if they can be read in no other way."""
    return body if reply == json.decode(body) and not _repeats_a_key(body) else json.encode(reply)


def qualified(namespace: str | None, name: str) -> str:
    """A tool's name in the policy. Some clients end a namespace with the separator."""
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def _repeats_a_key(text: str | bytes) -> bool:
    """Parsers differ on which value such a key has, so the agent's might not see the judge's."""
    repeats: list[bool] = []
    try:
        stdlib_json.loads(
            text, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs))
        )
    except (ValueError, RecursionError):
        return True
    return any(repeats)
