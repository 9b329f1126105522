"""The sentences that pass between backends, the kernel and agents."""

from collections.abc import Iterable

from hkos.abi.chat import RefusedCall
from hkos.abi.errors import Unavailable
from hkos_fastpath.apis.decoding import ANYTHING, MALFORMED


def complaint(body: bytes) -> str:
    """The sentence in an error's body, wherever this kind of server puts it."""
    try:
        found = ANYTHING.decode(body)
    except MALFORMED:
        found = body.decode(errors="replace")
    for field in ("response", "error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(field) or found
    return " ".join(str(found).split()) or "no reason given"


def failed(body: bytes) -> Unavailable:
    return Unavailable(f"the model server failed: {complaint(body)}")


def unfinished() -> Unavailable:
    return Unavailable("the model server stopped before it finished its reply")


def explanation(refused: Iterable[RefusedCall], *, after_text: bool) -> str:
    """What stands in a reply for its refused calls. The model reads it too, on its next turn."""
    text = "".join(f"\n\n[HKOS refused the call to {r.call.name}: {r.reason}]" for r in refused)
    return text if after_text else text.lstrip()
