"""A record in a few words."""

from collections.abc import Callable
from typing import Any

from msgspec import json

from hkos.abi import records as ev
from hkos.abi.policy import Policy, show
from hkos_userland.forensics.selection import is_scan


def describe(record: ev.Record, payloads: Callable[[ev.Record], dict[str, Any]]) -> str:
    """The result holds agents' text as it is. Make it inert before it is shown."""

    def brief(name: str) -> str:
        return shortened(payloads(record).get(name))

    def note() -> str:
        return f": {text}" if (text := brief("note")) else ""

    def priced(terms: ev.Reserved | ev.Held) -> str:
        loan = f", lent by {terms.lender} to {record.domain}" if terms.lender else ""
        return f"{terms.tool} {brief('args')} at risk {show(terms.risk, 'risk')}{loan}"

    match record.event:
        case ev.Booted() as boot:
            cut = "; the last run was cut off, so its final hot calls may be missing"
            return f"in {boot.mode} mode{cut if boot.unclean else ''}{_observed(boot.policy)}"
        case ev.Reloaded(policy=policy):
            return f"{len(policy.agents)} agents, {len(policy.tools)} tools{_observed(policy)}"
        case ev.Rotated(key=key):
            return f"checkpoints are now signed by the key {key}"
        case ev.Erased(slots=slots, tasks=tasks, keys=keys):
            parts = [f"every version of {shortened(', '.join(keys))}"] * bool(keys)
            parts += [f"the payloads of {', '.join(tasks)}"] * bool(tasks)
            return "; ".join(parts) or f"{len(slots)} keys destroyed"
        case ev.Retired(length=0):
            return "new files are begun, so that these can age"
        case ev.Retired(length=length):
            return f"records 1 to {length} may leave the state folder"
        case ev.Recovered():
            return "from a backup, which may lack effects that ran; new ones are held"
        case ev.Reconciled():
            return "effects are no longer held for the restored backup"
        case ev.Listed(what=what):
            return f"{what} {brief('asked')}" if "asked" in record.sealed else what
        case ev.KeyCreated(key=key, agent=agent, run=run):
            return f"{key} for {agent}" + (f", for run {run} alone" if run else "")
        case ev.KeyRevoked(key=key, tasks=tasks):
            return f"{key}, ending {len(tasks)} tasks"
        case ev.TaskStarted(task=task):
            return (f"child of {task.ancestors[-1]} " if task.ancestors else "") + brief("goal")
        case ev.TaskEnded(reason=reason):
            return reason
        case ev.Paused(tasks=tasks) | ev.Resumed(tasks=tasks):
            return f"with {', '.join(tasks[1:])}" if tasks[1:] else ""
        case ev.Reviewed(step=step):
            return f"workspace {step}" + ("" if (c := brief("changes")) == "null" else f": {c}")
        case ev.Connected(host=host, port=port, addresses=addresses, tool=tool):
            where = f"{f'[{host}]' if ':' in host else host}:{port} at {', '.join(addresses)}"
            return f"{record.call} {where}" + (f", for tool {tool}" if tool else "")
        case ev.Disconnected(sent_bytes=sent, received_bytes=received):
            return f"{record.call} {sent} bytes sent, {received} received"
        case ev.Revoked(capabilities=names) | ev.Tainted(labels=names):
            return ", ".join(names)
        case ev.Wrote(key=key, version=version) if "value" not in record.sealed:
            return f"{key}, version {version}: deleted"
        case ev.Wrote(key=key, version=version, expires_ns=expires_ns) if expires_ns:
            return f"{key}, version {version}, for {(expires_ns - record.at_ns) / 1e9:.0f} s"
        case ev.Cleared(key=key, version=version):
            return f"{key}, version {version}: an operator took its labels off"
        case ev.Read(key=key) if is_scan(record.event):
            return f"{key}, scanned for a listing or a search"
        case ev.Wrote(key=key, version=version) | ev.Read(key=key, version=version):
            return f"{key}, version {version}"
        case ev.Checkpointed() | ev.Dispatched():
            return record.call
        case ev.Restored(checkpoint=checkpoint, versions=versions):
            return f"{checkpoint}, putting back {len(versions)} keys"
        case ev.Reserved(approval=approval, concerns=concerns) as terms:
            what = priced(terms)
            if approval:
                return f"{what}, approved as {approval}"
            return f"OBSERVE MODE let through ({', '.join(concerns)}) {what}" if concerns else what
        case ev.Held(concerns=concerns) as held:
            return f"{record.call} ({', '.join(concerns)}) {priced(held)}"
        case ev.Ruled(approved=approved):
            return f"{record.call} {'approved' if approved else 'denied'}{note()}"
        case ev.Resolved(applied=applied):
            return f"{record.call} " + (f"applied: {brief('result')}" if applied else "not applied")
        case ev.Granted(level=level, unit=unit, amount=amount):
            return f"{show(amount, unit)} {unit} to {level}{note()}"
        case ev.Delivered():
            return f"the result of {record.call} reached its caller"
        case ev.Passed(tool=tool, unlisted=unlisted):
            what = f"{tool} {brief('args')}" if "args" in record.sealed else tool
            return f"OBSERVE MODE let through (unlisted) {what}" if unlisted else what
        case ev.Settled(outcome=outcome):
            result = f": {brief('result')}" if record.sealed else ""
            return f"{record.call} {outcome.replace('_', ' ')}{result}"
        case ev.Pinned(tool=tool, digest=digest) | ev.Suspended(tool=tool, digest=digest):
            return f"{tool}, description {digest}"
        case ev.Prompted(model=model):
            return model
        case ev.Repeated(effect=effect):
            return f"answered with the result of {effect}"
        case ev.Leased(used=used, held=held):
            return f"{used} tokens used, {held} held"
        case ev.Inferred() as used:
            prompt = f"{used.prompt_tokens} tokens in ({used.cached_tokens} cached)"
            return f"{used.model}: {prompt}, {used.completion_tokens} out"
        case ev.Invoked(tool=tool, failed=failed):
            return f"{tool} {brief('args')}" + (f" failed: {brief('result')}" if failed else "")
        case ev.Refused(code=code):
            return f"{code}: {brief('reason')}"
    return ""


def shortened(value: Any) -> str:
    text = value if isinstance(value, str) else json.encode(value).decode()
    return text if len(text) <= 200 else text[:199] + "…"


def _observed(policy: Policy) -> str:
    names = [name for name, agent in policy.agents.items() if agent.observe]
    return f"; OBSERVE MODE for {', '.join(names)}" if names else ""
