"""Every call of the SDK, written once: the syscall to make, and how to read its answer. No I/O."""

import json as strict_json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from msgspec import Struct, ValidationError, convert, json, to_builtins

from hkos.abi import syscalls
from hkos.abi.chat import Effort, Message, Prompt, Reply
from hkos.abi.errors import Invalid
from hkos.abi.syscalls.context import CtxInfer, Sequel

R = TypeVar("R")

Arguments = Mapping[str, Any] | None
Messages = str | Sequence[Message]


class Operation(Struct, Generic[R], frozen=True):
    call: syscalls.Syscall[Any]
    read: Callable[[Any], R]


@dataclass(frozen=True, slots=True)
class Entry:
    value: Any
    version: int
    """0 if the key holds nothing."""
    labels: list[str]


class Narrowing(TypedDict, total=False):
    """What a new task is for, and how it is narrower than its agent or parent."""

    goal: str
    tools: list[str] | None
    models: list[str] | None
    reads: list[str] | None
    writes: list[str] | None
    context_budget: int | None
    token_budget: int | None
    time_budget: float | None
    risk_budget: float | None
    priority: syscalls.Priority | None


class Options(TypedDict, total=False):
    model: str
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str
    schema: Mapping[str, Any] | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    stop: Sequence[str] | str
    effort: Effort | None
    parallel_tool_calls: bool
    context: bool


def ctx_alloc(**narrowing: Unpack[Narrowing]) -> Operation[syscalls.Started]:
    return Operation(syscalls.CtxAlloc(**narrowing), _same)


def fork(**narrowing: Unpack[Narrowing]) -> Operation[syscalls.Started]:
    return Operation(syscalls.Fork(**narrowing), _same)


def llm_infer(messages: Messages = (), **options: Unpack[Options]) -> Operation[Reply]:
    """Ask a model. A plain string is one user message.

    With `context=True`, the messages follow the resident pages of `task.ctx`.
    """
    return _inference(messages, dict(options), stream=False)


def llm_stream(messages: Messages = (), **options: Unpack[Options]) -> Operation[Reply]:
    return _inference(messages, dict(options), stream=True)


def tools() -> Operation[list[dict[str, Any]]]:
    """The tools that this task may call, in the form that `llm_infer` takes."""
    return Operation(syscalls.ToolList(), to_builtins)


def tool_invoke(
    tool: str, args: Arguments = None, *, key: str | None = None, wait: float | None = None
) -> Operation[Any]:
    """Run a tool. If it is irreversible, this is `irrev_commit`."""
    return Operation(syscalls.ToolInvoke(tool, _arguments(args), key, wait), json.decode)


def irrev_commit(
    tool: str, args: Arguments = None, *, key: str | None = None, wait: float | None = None
) -> Operation[Any]:
    """Run an effect, within the risk budget. With the same `key` it never runs twice.

    If it is held for approval, it waits for up to `wait` seconds.
    """
    return Operation(syscalls.IrrevCommit(tool, _arguments(args), key, wait), json.decode)


def appeal(tool: str, args: Arguments, reason: str) -> Operation[str]:
    """Ask an operator to let one refused call through. Returns the hold's id, and runs nothing."""
    return Operation(syscalls.Appeal(tool, _arguments(args), reason), _same)


def mem_read(key: str, default: Any = None, *, domain: str | None = None) -> Operation[Any]:
    """The value of `key`. `domain` names another domain that shares it."""
    call = syscalls.MemRead(key, domain)
    return Operation(call, lambda got: default if got.json is None else json.decode(got.json))


def mem_entry(key: str, *, domain: str | None = None) -> Operation[Entry]:
    """The value of `key`, with its version and labels."""
    call = syscalls.MemRead(key, domain)
    return Operation(
        call, lambda got: Entry(json.decode(got.json or "null"), got.version, got.labels)
    )


def mem_write(key: str, value: Any, *, if_version: int | None = None) -> Operation[int]:
    """Store a JSON value, durably. Returns its version, which is above every earlier one."""
    return Operation(syscalls.MemWrite(key, _json(value), if_version), _same)


def checkpoint(state: Any = None) -> Operation[str]:
    """Mark this point, with any JSON `state`. Returns the checkpoint's id."""
    return Operation(syscalls.Checkpoint(_json(state)), _same)


def restore(checkpoint: str | None = None) -> Operation[Any]:
    """Undo this task's writes to its agent's memory since a checkpoint, and return its state."""
    return Operation(syscalls.Restore(checkpoint), json.decode)


def _inference(messages: Messages, options: dict[str, Any], *, stream: bool) -> Operation[Reply]:
    model, paged = options.pop("model", "default"), options.pop("context", False)
    options["messages"] = (
        [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    )
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    given = {name: value for name, value in options.items() if value is not None}
    try:
        if paged:
            return Operation(CtxInfer(convert(given, Sequel), model, stream), _same)
        prompt = convert(given, Prompt)
    except ValidationError as error:
        raise Invalid(f"malformed llm_infer: {error}") from None
    return Operation(syscalls.LlmInfer(prompt, model, stream), _same)


def _same(answer: R) -> R:
    return answer


EXIT: Operation[None] = Operation(syscalls.Exit(), _same)


def _arguments(args: Arguments) -> bytes:
    return _json({} if args is None else args)


def _json(value: object) -> bytes:
    # The standard library refuses NaN and bytes, where msgspec would quietly change them.
    try:
        return _encode(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Invalid(f"this value is not JSON: {error}") from None


_encode = strict_json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode
