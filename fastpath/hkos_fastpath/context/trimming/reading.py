"""The tool by which a model reads what was paged out."""

from collections.abc import Mapping

from msgspec import DecodeError, Struct, json

from hkos_fastpath.context.trimming.conversation import Conversation
from hkos_fastpath.inference.backend import BYTES_PER_TOKEN

DESCRIPTION = "Read a tool result that was paged out, or a part of it."
PARAMETERS = {
    "type": "object",
    "properties": {
        "handle": {"type": "string"},
        "start": {"type": "integer", "description": "The first line to read, from 1."},
        "search": {"type": "string", "description": "Read only the lines that hold this."},
    },
    "required": ["handle"],
}


class PagedIn(Struct, frozen=True):
    text: str
    media_of: str = ""
    """The handle of a result whose images and files go with the text."""
    failed: bool = False


class _Ask(Struct, frozen=True):
    handle: str
    start: int | None = None
    search: str | None = None


def page_in(
    conversation: Conversation, stand_ins: Mapping[str, str], arguments: str, *, calls: int = 1
) -> PagedIn:
    """The answer to one of `calls` page-ins that the model made at once. It never raises.

    It must be small enough that the next `plan` can show all of them in full.
    """
    try:
        ask = json.decode(arguments, type=_Ask)
    except (DecodeError, RecursionError) as fault:
        return PagedIn(f"The arguments are wrong: {fault}.", failed=True)
    result = next((r for r in conversation.results if r.handle == ask.handle), None)
    if result is None:
        return PagedIn(f'No result has the handle "{ask.handle[:40]}".', failed=True)
    room = (conversation.budget - conversation.fixed_tokens) * BYTES_PER_TOKEN // (2 * calls)
    lines = result.text.splitlines(keepends=True)[max(ask.start or 1, 1) - 1 :]
    text = "".join(line for line in lines if (ask.search or "") in line)
    if len(text) > room:
        text = f"{text[: max(room, 0)]}\n[There is more: give `start` or `search`.]"
    return PagedIn(text or "[No text.]", result.handle)
