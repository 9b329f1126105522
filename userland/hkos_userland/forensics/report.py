"""What a report says. Every string may hold agents' text as it is."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec import Struct, json

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos_userland.forensics import causes
from hkos_userland.forensics.bundle import Bundle, claims
from hkos_userland.forensics.bundle.trees import is_task
from hkos_userland.forensics.causes.graph import APPLIED
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.repeats import once
from hkos_userland.forensics.selection import Numbered, Selection, verdict_of
from hkos_userland.forensics.source import Missing
from hkos_userland.forensics.timeline import describe
from hkos_userland.forensics.view import View

MAX_RECORDS = 20_000
MAX_PAYLOAD_CHARS, MAX_CHARS = 20_000, 50_000_000


class Payload(Struct, frozen=True):
    name: str
    text: str = ""
    remark: str = ""
    """The report's own words, and never an agent's."""


class Row(Struct, frozen=True):
    seq: int
    record: ev.Record
    detail: str
    payloads: list[Payload]


class Integrity(Struct, frozen=True):
    headline: str
    proved: list[str]
    unproved: list[str]


class Facts(Struct, frozen=True):
    subjects: list[str]
    integrity: Integrity
    counts: dict[str, int]
    """Of verdicts, and of `effects`, their `risk` and `tokens`."""
    graphs: list[causes.Graph]
    rows: list[Row]


def gather(view: View, subjects: list[str], selection: Selection) -> Facts:
    records = list(islice(view.records(selection), MAX_RECORDS + 1))
    if len(records) > MAX_RECORDS:
        raise _too_much(f"{MAX_RECORDS} records")
    graphs = []
    for subject in subjects:
        with suppress(Invalid):  # Such as a task's end, which has no causes to follow.
            graphs += [] if is_task(view, subject) else [causes.why(view, subject)]
    rows, shown, chars = [], set[str](), 0
    for seq, record in records:
        payloads = list(_payloads(view, record, shown))
        if (chars := chars + sum(len(each.text) for each in payloads)) > MAX_CHARS:
            raise _too_much(f"{MAX_CHARS // 10**6} million characters of payloads")
        rows.append(Row(seq, record, describe(record, view.payloads), payloads))
    return Facts(subjects, _integrity(view), _count(records), graphs, rows)


def _too_much(limit: str) -> Invalid:
    return Invalid(f"a report holds up to {limit}; name a record or a task, or add a filter")


def _payloads(view: View, record: ev.Record, shown: set[str]) -> Iterator[Payload]:
    """Each prompt repeats the one before it, so only what is new is given."""
    for name, value in view.payloads(record).items():
        references = record.sealed[name]
        if name not in ("prompt", "shown", "tools"):
            yield _payload(name, value)
            continue
        new = [n for n, reference in enumerate(references) if reference not in shown]
        shown.update(references)
        if name == "tools":
            yield _payload(name, value) if new else Payload(name, remark="as above")
            continue
        if repeated := len(references) - len(new):
            yield Payload(name, remark=f"{repeated} of its {len(references)} parts are above")
        yield from (_payload(f"{name}, part {n + 1}", value[n]) for n in new)


def _payload(name: str, value: Any) -> Payload:
    if isinstance(value, Missing):
        return Payload(name, remark=value.strip("()"))
    text = value if isinstance(value, str) else json.format(json.encode(value)).decode()
    cut = len(text) - MAX_PAYLOAD_CHARS
    remark = f"{cut} more characters are left out" if cut > 0 else "" if text else "empty"
    return Payload(name, text[:MAX_PAYLOAD_CHARS], remark)


def _count(records: list[Numbered]) -> dict[str, int]:
    counts, prices, applied = Counter[str](), {}, {}
    for _, record in once(records):
        counts[verdict_of(record.event) or ""] += 1
        match record.event:
            case ev.Reserved(risk=risk):
                prices[record.call] = risk
            case ev.Settled(outcome=outcome):
                applied[record.call] = outcome in APPLIED
            case ev.Resolved() as word:
                applied[record.call] = word.applied
            case ev.Inferred() as used:
                counts["tokens"] += used.prompt_tokens + used.completion_tokens
    spent = [risk for call, risk in prices.items() if applied.get(call, True)]
    return {**counts, "effects": len(spent), "risk": sum(spent)}


def _integrity(view: View) -> Integrity:
    source = view.unfiltered("verify the log") if view.viewer.operator else None
    if isinstance(source, Bundle):
        proof = source.proof
        return Integrity("The bundle verifies", [*claims.proved(proof)], [*claims.unproved(proof)])
    point = view.checkpoint()
    signed = f"Its checkpoint signs {point.length} records, with head {point.head}."
    if not isinstance(source, Reader):
        limit = "That the whole log is sound: only the state folder's owner can verify it."
        return Integrity("The log has a signed checkpoint", [signed], [limit])
    found = source.verify()
    local = "That root did not rewrite it: the witness that was used is on the same host."
    tail = [f"That nothing was cut after the checkpoint: {found.unsigned} records are unsigned."]
    unproved = [local, *tail * bool(found.unsigned)]
    return Integrity("The log verifies", ["Every record is in its place.", signed], unproved)
