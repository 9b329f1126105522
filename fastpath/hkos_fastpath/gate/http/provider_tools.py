"""Tools that a provider would run, out of the kernel's sight. They are off unless listed."""

from msgspec import Raw, Struct, json

from hkos.abi.errors import Denied
from hkos.abi.records import Refused
from hkos_fastpath.apis.contract import Api, Request
from hkos_fastpath.apis.requests import unversioned
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.notes import Notes


class _Tool(Struct):
    type: str | None = None


def withhold(
    api: Api, request: Request, body: bytes, allowed: list[str]
) -> tuple[Request, list[str]]:
    """Some clients offer one unasked, beside their own tools. The request can go on without it."""
    barred = set(request.provider_tools) - set(allowed)
    offered = json.decode(request.tools or b"[]", type=list[Raw])
    kept = [t for t in offered if unversioned(json.decode(t, type=_Tool).type or "") not in barred]
    choice = bytes(request.fields.get("tool_choice", b""))
    if not 0 < len(kept) < len(offered) or any(kind.encode() in choice for kind in barred):
        return request, []
    fields = json.decode(body, type=dict[str, Raw])
    return api.parse(json.encode({**fields, "tools": kept})), sorted(barred)


def enforce(
    entered: Entered, request: Request, withheld: list[str], allowed: list[str], notes: Notes
) -> None:
    """Refuse a request that still has one, and record those that were taken out."""
    barred = [kind for kind in request.provider_tools if kind not in allowed]
    for kind in barred[:1] or withheld[:16]:
        reason = json.encode(_why(kind, entered.task.agent))
        notes.add(Refused("offer", kind, "Denied"), entered.id, entered.author, reason=[reason])
    if barred:
        raise Denied(_why(barred[0], entered.task.agent), recorded=True)


def _why(kind: str, agent: str) -> str:
    return (
        f'the provider would run the tool "{kind[:64]}", out of the kernel\'s sight; leave it out,'
        f" or list it in provider_tools under [agents.{agent}]"
    )
