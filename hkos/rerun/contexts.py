"""The calls of `task.ctx`, answered from the tape. No pager runs: the log has each answer."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import TypeGuard

from msgspec import Raw, json
from msgspec.structs import asdict, replace

from hkos.abi import records as ev
from hkos.abi import syscalls
from hkos.abi.chat import Prompt
from hkos.abi.syscalls import context
from hkos.rerun.steps import Call, Step
from hkos_fastpath.gate.contexts.records import asked

Numbered = tuple[int, ev.Record]


def folded(records: Sequence[Numbered], plain: MutableMapping[str, bytes]) -> Iterator[Numbered]:
    """The records as the program saw its calls, without what the kernel read and wrote for them.

    A prompt from a context keeps only the program's own messages, which are added to `plain`.
    """
    calls = {r.call: r.event.what for _, r in records if _is_on_context(r.event)}
    prompts = {r.call for _, r in records if _is_to_model(r.event)}
    values: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for _, record in records:
        if isinstance(record.event, ev.Read) and record.call in calls and "value" in record.sealed:
            values[record.call][f"value of {record.event.key}"] = record.sealed["value"]
    for seq, record in records:
        event, sealed = record.event, record.sealed
        if record.call in calls:
            if _is_on_context(event):
                yield seq, replace(record, sealed=sealed | values[record.call])
            elif isinstance(event, ev.Refused) and event.action != "infer":
                yield seq, replace(record, event=replace(event, action=calls[record.call]))
        elif isinstance(event, ev.Read | ev.Wrote):
            if record.call not in prompts and event.key[0] != "~":
                yield seq, record
        elif "own" in sealed and (own := sealed["own"][0]) in plain:
            said = json.decode(plain[own], type=list[Raw])
            parts = {f"{own}/{n}": bytes(message) for n, message in enumerate(said)}
            plain.update(parts)
            yield seq, replace(record, sealed=sealed | {"prompt": [*parts]})
        else:
            yield seq, record


def _is_on_context(event: ev.AnyEvent) -> TypeGuard[ev.Listed]:
    return isinstance(event, ev.Listed) and event.what in context.TABLE


def _is_to_model(event: ev.AnyEvent) -> bool:
    return isinstance(event, ev.Inferred) or (
        isinstance(event, ev.Refused) and event.action == "infer"
    )


def call_of(call: syscalls.Syscall[bytes]) -> Call:
    return Call.of("context", syscalls.NAMES[type(call)], **asked(call))


def answer_of(step: Step) -> bytes:
    """With the value of each page put back."""
    answer, keys = json.decode(step.payload("listing")), json.decode(step.payload("keys"))
    for page, key in zip(answer.get("pages", [answer]) if keys else (), keys, strict=True):
        page["value"] = Raw(step.payload(f"value of {key}"))
    return json.encode(answer)


def plainly(call: context.CtxInfer) -> syscalls.LlmInfer:
    return syscalls.LlmInfer(Prompt(**asdict(call.prompt)), call.model, call.stream)
