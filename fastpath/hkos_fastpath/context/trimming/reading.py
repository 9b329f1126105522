"""The tool by which a model reads what was paged out.

Places are counted in characters, since a result may be one line of a megabyte.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, json

from hkos_fastpath.context.trimming.conversation import Conversation, Result, tokens_of
from hkos_fastpath.context.trimming.cutting import head
from hkos_fastpath.context.trimming.planning import least

DESCRIPTION = (
    "Read or search a tool result that is marked [Paged out]. It is kept whole: use this"
    " before you rely on a part that you cannot see."
)
PARAMETERS = {
    "type": "object",
    "properties": {
        "handle": {"type": "string", "description": "Such as r3."},
        "search": {"type": "string", "description": "Show only the places with this exact text."},
        "start": {"type": "integer", "description": "The character to begin at."},
        "end": {"type": "integer"},
    },
    "required": ["handle"],
}
NOTE_TOKENS = 70
"""Kept for what an answer says of itself."""
PAGE = 1 / 4
"""The share of the budget that one round of page-ins may take."""
GLANCE = 1 / 4
"""The share of a full page that a search takes, or a look into a long result that gives no end."""
AROUND_LINES, AROUND_CHARACTERS = 2, 200

_Place = Annotated[int, Meta(ge=0, le=1 << 40)]


class PagedIn(Struct, frozen=True):
    text: str
    media_of: str = ""
    """The handle of a result whose images and files go with the text."""
    failed: bool = False


class _Ask(Struct, frozen=True, forbid_unknown_fields=True):
    handle: str
    search: str | None = None
    start: _Place | None = None
    end: _Place | None = None


def page_in(
    conversation: Conversation, stand_ins: Mapping[str, str], arguments: str, *, calls: int = 1
) -> PagedIn:
    """The answer to one of `calls` page-ins that the model made at once. It never raises.

    It is small enough that the next `plan` can show all of them in full.
    """
    try:
        ask = json.decode(arguments, type=_Ask, strict=False)
    except (DecodeError, RecursionError, UnicodeError) as fault:
        return _failed(f"{str(fault)[:100]}. Give handle, and any of search, start and end")
    results = conversation.results
    known = {result.handle: result for result in (*conversation.folded, *results)}
    if not (result := known.get(ask.handle.strip())):
        latest = ", ".join([r.handle for r in results if r.handle in stand_ins][-10:]) or "none"
        return _failed(f'No result has the handle "{ask.handle[:40]}". Last paged out: {latest}')
    start, end = ask.start or 0, min(ask.end or len(result.text), len(result.text))
    if start >= max(end, 1):
        size = len(result.text)
        return _failed(f"{result.handle} has {size} characters; start must be below that, and end")
    spare = conversation.budget - conversation.fixed_tokens - sum(map(least, results))
    room = spare * 3 // (4 * calls) - NOTE_TOKENS
    if room < NOTE_TOKENS:
        return _failed("The context has no room for this. Ask for one thing at a time, or go on")
    page = max(NOTE_TOKENS, int(conversation.budget * PAGE) // calls)
    if ask.search:
        tokens = min(room, max(2 * AROUND_CHARACTERS, int(page * GLANCE)))
        return _search(result, ask.search, start, end, tokens)
    media = bool(result.media) and not start and result.media_tokens <= room - NOTE_TOKENS
    page, rest = min(page, room - media * result.media_tokens), result.text[start:end]
    text = head(rest, page)
    if text != rest and not ask.end:
        text = head(text, max(NOTE_TOKENS, int(page * GLANCE)))
    stop = start + len(text)
    notes = [f"{result.handle}, characters {start} to {stop} of {len(result.text)}."]
    if stop < end:
        notes.append(
            f"For more, give start {stop}{'' if ask.end else ', and an end to get more at once'}."
        )
    if result.media and not start and not media:
        notes.append("Its images or files do not fit in the context.")
    return PagedIn(f"[{' '.join(notes)}]\n{text}", result.handle * media)


def _failed(why: str) -> PagedIn:
    return PagedIn(f"{why}.", failed=True)


def _search(result: Result, sought: str, start: int, end: int, tokens: int) -> PagedIn:
    text, sought, parts, more = _folded(result.text), _folded(sought), list[str](), ""
    for at, first, last in _places(text, sought, start, end):
        part = f"[at {first}]\n{result.text[first:last]}"
        if (size := tokens_of(part) + 1) > tokens:
            if parts:
                more = f" For more, give start {at}."
                break
            part = head(f"[at {at}]\n{result.text[at:last]}", tokens)
        parts.append(part)
        tokens -= size
    if not parts:
        return PagedIn(f"[{result.handle}: no match. A search is for exact text, not a pattern.]")
    title = f"[{result.handle}, matches: {text.count(sought, start, end)}.{more}]"
    return PagedIn("\n".join((title, *parts)))


def _folded(text: str) -> str:
    # The dotted capital is the one letter whose lower case is longer, which would shift places.
    return text.replace("İ", "i").lower()


def _places(text: str, sought: str, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each match that the last did not show, and where the lines around it begin and end."""
    last = 0
    while (at := text.find(sought, start, end)) >= 0:
        after = at + len(sought)
        above = text[max(min(last, at), at - AROUND_CHARACTERS) : at].split("\n")
        below = text[after : after + AROUND_CHARACTERS].split("\n")
        last = after + len("\n".join(below[: AROUND_LINES + 1]))
        yield at, at - len("\n".join(above[-AROUND_LINES - 1 :])), last
        # Where a line was cut short, a match near the cut has not been shown with its context.
        is_cut = len(below) <= AROUND_LINES + 1 and last < len(text)
        start = max(after, last - len(sought) + 1 - is_cut * AROUND_CHARACTERS // 2)
