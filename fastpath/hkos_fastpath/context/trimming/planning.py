"""Chooses the results to page out: the oldest first, many at a time."""

from collections.abc import Mapping

from hkos_fastpath.context.trimming.conversation import Conversation, Result, tokens_of

LOW_WATER = 0.6
"""A batch goes down to this share of the budget, so that the next is some requests away."""


def plan(conversation: Conversation, before: Mapping[str, str]) -> dict[str, str]:
    """By handle, the text that stands in for each result that is not shown in full.

    `before` is the plan for the last request, or empty if that is not known. Any change to it costs
    the cached prefix from there on. If nothing can fit, this is the smallest plan.
    """
    stand_ins, size = dict(before), conversation.tokens(before)
    if size <= conversation.budget:
        return stand_ins
    results = conversation.results
    for result in results:
        goal = conversation.budget * (1 if result is results[-1] else LOW_WATER)
        if size <= goal or result.handle in stand_ins:
            continue
        text = _stand_in(result, conversation.tool)
        if (saved := result.tokens - tokens_of(text)) > 0:
            stand_ins[result.handle], size = text, size - saved
    return stand_ins


def _stand_in(result: Result, tool: str) -> str:
    return (
        f"[Paged out: {result.tokens} tokens from {result.call.tool}."
        f' Call {tool} with handle "{result.handle}" to read it.]'
    )
