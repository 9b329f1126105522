"""Decides how much of each result a model is shown.

A result only ever shrinks: from whole, or a preview if it is oversized, to a card, to a bare
handle. To change one costs the cached prefix from there on. So an oversized result is cut before
it is first sent, and nothing else changes until the budget is reached, when many go at once.

Sizes are settled first, and text is written only for those that changed. A request that changes
nothing reads nothing that is paged out.
"""

from collections.abc import Mapping

from hkos_fastpath.context.paging.tuning import Tuning
from hkos_fastpath.context.trimming.conversation import (
    Called,
    Conversation,
    Result,
    Said,
    tokens_of,
)
from hkos_fastpath.context.trimming.handles import Writer, bare
from hkos_fastpath.context.trimming.usage import Usage
from hkos_fastpath.inference.backend import BYTES_PER_TOKEN
from hkos_policies.schema import Plugin

OVERSIZED, PREVIEW, LARGEST_CARD = 1 / 6, 1 / 12, 1 / 32
"""As shares of the budget."""
CARD, SMALLEST_CARD = 1 / 6, 160
"""As a share of its result, and in tokens."""
KEPT, KEPT_IF_IN_USE, IN_USE_STEPS = 1 / 2, 3 / 4, 3
"""The share of their room that older results have after a batch, so that the next is far off. It
is more if that keeps those of the last steps, which the model would only page in again."""
TALK, TALK_CHARACTERS = 3, 4000
"""The latest messages of each side that say what the work is about, and how much of each."""

Sizes = dict[str, int]
"""In tokens, by handle."""


def plan(
    conversation: Conversation, before: Mapping[str, str], eviction: str | Plugin = "utility"
) -> dict[str, str]:
    """By handle, the text that stands in for each result that is not shown in full.

    `before` is the plan for the last request, or empty if that is not known. If nothing can fit,
    this is the smallest plan.
    """
    results, budget = conversation.results, conversation.budget
    kept = {r.handle: before[r.handle] for r in results if r.handle in before}
    were = {r.handle: tokens_of(kept[r.handle]) if r.handle in kept else r.tokens for r in results}
    preview = max(SMALLEST_CARD, int(budget * PREVIEW))
    sizes, most = dict(were), max(budget * OVERSIZED, 2 * preview)
    for result in results:
        # Images do not count here, since a preview shows nothing of them.
        text_tokens = were[result.handle] - result.media_tokens
        is_oversized = text_tokens > (preview if result.is_fold else most)
        if is_oversized and result.handle not in kept and not result.paged_in:
            sizes[result.handle] = preview
    if conversation.fixed_tokens + sum(sizes.values()) > budget:
        sizes = _batch(conversation, kept, sizes, Tuning(eviction))
    if sizes == were:
        return kept
    return kept | _written(conversation, kept, {h: n for h, n in sizes.items() if n < were[h]})


def least(result: Result) -> int:
    """The fewest tokens that a result can be brought down to."""
    size = tokens_of(handle := bare(result))
    return size if len(result.text) > len(handle) else min(size, result.tokens)


def _batch(
    conversation: Conversation, kept: Mapping[str, str], sizes: Sizes, tuning: Tuning
) -> Sizes:
    """All have their least. What is left goes to the unread, then to cards, then to whole texts."""
    results, unread = conversation.results, {r.handle: r for r in conversation.unread}
    floors = {r.handle: min(least(r), sizes[r.handle]) for r in results}
    floors |= {handle: sizes[handle] for handle, result in unread.items() if result.paged_in}
    spare = conversation.budget - conversation.fixed_tokens - sum(floors.values())
    if spare <= 0:
        return floors
    wanted = {handle: sizes[handle] - floor for handle, floor in floors.items()}
    given = _shared({handle: wanted[handle] for handle in unread}, spare)
    older = [r for r in results if r.handle not in unread and wanted[r.handle]]
    shown = _seen(older, kept, conversation.budget)
    usage = Usage(conversation.entries, shown, tuning)
    cards = {h: _card(sizes[h], conversation.budget) - floors[h] for h in shown}
    rests = {handle: wanted[handle] - card for handle, card in cards.items()}
    spare -= sum(given.values())
    in_use = sum(rest for handle, rest in rests.items() if usage.idle(handle) <= IN_USE_STEPS)
    for_cards = min(sum(cards.values()), spare * KEPT / 2)
    room = int(min(max(spare * KEPT, for_cards + in_use), spare * KEPT_IF_IN_USE))
    cards = usage.staying(cards, int(max(for_cards, room - sum(rests.values()))))
    rests = usage.staying({h: rests[h] for h in cards}, room - sum(cards.values()))
    given |= {handle: card + rests.get(handle, 0) for handle, card in cards.items()}
    return {handle: floor + given.get(handle, 0) for handle, floor in floors.items()}


def _card(tokens: int, budget: int) -> int:
    """A result that is hardly larger than its card would be is its own."""
    card = max(SMALLEST_CARD, int(min(tokens * CARD, budget * LARGEST_CARD)))
    return card if tokens > 1.5 * card else tokens


def _shared(wanted: Sizes, room: int) -> Sizes:
    """Equal shares, but none more than it wants."""
    given: Sizes = {}
    for handle in sorted(wanted, key=wanted.__getitem__):
        given[handle] = min(wanted[handle], room // (len(wanted) - len(given)))
        room -= given[handle]
    return given


def _seen(results: list[Result], kept: Mapping[str, str], budget: int) -> dict[str, str]:
    """What the last prompt held of each. With no earlier plan that may be megabytes, of which the
    model cannot have seen more than the newest."""
    seen, left = {}, budget * BYTES_PER_TOKEN
    for result in reversed(results):
        seen[result.handle] = kept.get(result.handle, result.text)[:left]
        left -= len(seen[result.handle])
    return seen


def _written(conversation: Conversation, kept: Mapping[str, str], cut: Sizes) -> dict[str, str]:
    results = [result for result in conversation.results if result.handle in cut]
    if all(cut[result.handle] <= least(result) for result in results):
        return {result.handle: bare(result) for result in results}
    shown, talk = [], {"user": [""], "model": [""], "system": [""]}
    for entry in conversation.entries:
        match entry:
            case Said(role, text):
                shown.append(text)
                talk[role].append(text)
            case Called(_, arguments):
                shown.append(arguments)
            case Result(handle) if handle not in cut:
                shown.append(kept.get(handle, entry.text))
    topics = [text[:TALK_CHARACTERS] for text in talk["user"][-TALK:] + talk["model"][-TALK:]]
    writer = Writer(conversation.tool, shown, "\n".join(topics))
    return {r.handle: writer.stand_in(r, cut[r.handle]) for r in reversed(results)}
