import json
import re
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hkos_fastpath.context.trimming import (
    Called,
    Conversation,
    Entry,
    PagedIn,
    Result,
    Said,
    page_in,
    plan,
    tokens_of,
)

BUDGET, FIXED = 8000, 500


def rows(name: str, count: int) -> str:
    return "".join(f"row {n} of the table holds {name}_{n:04}\n" for n in range(count))


def step(number: int, text: str, arguments: str = "", **more: Any) -> list[Entry]:
    call = Called("read", arguments or json.dumps({"n": number}))
    return [call, Result(f"{'p' if more.get('paged_in') else 'r'}{number}", call, text, **more)]


def talk(*steps: list[Entry], task: str = "Go.", budget: int = BUDGET) -> Conversation:
    entries = [Said("user", task), *(entry for each in steps for entry in each)]
    return Conversation(entries, budget, FIXED, "page_in")


def ask(conversation: Conversation, calls: int = 1, **arguments: Any) -> PagedIn:
    return page_in(conversation, plan(conversation, {}), json.dumps(arguments), calls=calls)


def test_a_conversation_that_fits_is_left_alone() -> None:
    assert plan(talk(*(step(n, rows("a", 110)) for n in range(5))), {}) == {}


def test_an_oversized_result_says_what_it_holds() -> None:
    text = f"BEGIN\n{rows('a', 900)}see src/billing/refund_rules.py\n{rows('b', 900)}3 FAILED"
    said = plan(talk(step(1, text, '{"path": "big.log"}'), task="Fix the refund."), {})["r1"]
    for part in ("read", "big.log", str(len(text)), '"r1"', "page_in", "refund_rules.py"):
        assert part in said
    start, end = map(int, re.findall(r"characters (\d+) to (\d+) are left out", said)[0])
    assert 0 < start < end < len(text)
    assert text[:start] in said
    assert text[end:] in said


def test_a_name_that_the_prompt_has_is_not_listed() -> None:
    text = "and so on\n" * 900 + "order_77 order_78\n" + "and so on\n" * 900
    said = plan(talk(step(1, text), task="What of order_77?"), {})["r1"]
    assert said.endswith("[Names in it: order_78]")


def test_a_long_run_keeps_its_prefix_between_batches() -> None:
    steps = [step(n, rows(f"t{n}", 40)) for n in range(200)]
    before, batches = dict[str, str](), 0
    for count in range(1, len(steps) + 1):
        after = plan(conversation := talk(*steps[:count]), before)
        assert conversation.tokens(after) <= BUDGET
        assert set(before) <= set(after)
        assert not {f"r{count - 1}", f"r{count - 2}"} & set(after)
        batches, before = batches + (after != before), after
    assert 0 < batches < len(steps) / 4
    assert before["r0"] == "[Paged out: r0]"


@pytest.mark.parametrize(("eviction", "stays"), [("utility", True), ("fifo", False)])
def test_an_old_result_that_calls_still_use_stays(eviction: str, stays: bool) -> None:
    steps = [step(n, rows(f"t{n}", 80)) for n in range(9)]
    planned = plan(talk(*steps, step(9, "Done.", '{"id": "t0_0031"}')), {}, eviction)
    assert "r1" in planned
    assert ("r0" not in planned) == stays


def test_results_that_come_together_share_the_room() -> None:
    steps = [step(n, rows(f"t{n}", 110)) for n in range(8)] + [step(8, "Short.")]
    conversation = talk([call for call, _ in steps], [result for _, result in steps])
    planned = plan(conversation, {})
    assert set(planned) == {f"r{n}" for n in range(8)}
    assert BUDGET * 0.8 < conversation.tokens(planned) <= BUDGET


def test_what_cannot_fit_gets_the_smallest_plan() -> None:
    conversation = talk(step(1, rows("a", 9), failed=True), step(2, "ok"), budget=FIXED)
    assert plan(conversation, {}) == {"r1": "[Paged out: r1, an error]"}


_TEXTS = st.builds(str.__mul__, st.text('ab_/ \n"\0é語İ😀', max_size=12), st.integers(0, 1500))


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(_TEXTS, st.integers(0, 2)), max_size=10), st.integers(700, 9000))
def test_every_plan_fits_and_then_holds(results: list[tuple[str, int]], budget: int) -> None:
    steps, before = list[list[Entry]](), dict[str, str]()
    for n, (text, media) in enumerate(results):
        steps.append(step(n, text, media=media))
        conversation = talk(*steps, budget=budget)
        for planned in (plan(conversation, {}), before := plan(conversation, before)):
            assert conversation.tokens(planned) <= budget
            assert all(handle in said for handle, said in planned.items())
            assert plan(conversation, planned) == planned


@settings(max_examples=40, deadline=None)
@given(_TEXTS, st.integers(1200, 9000), st.sampled_from([None, 10**9]))
def test_pages_add_up_to_the_result(text: str, budget: int, end: int | None) -> None:
    conversation, read = talk(step(1, text), budget=budget), ""
    while True:
        answer = page_in(
            conversation, {}, json.dumps({"handle": "r1", "start": len(read), "end": end})
        )
        note, _, page = answer.text.partition("\n")
        read += page
        if f"give start {len(read)}" not in note:
            break
        assert page
    assert read == text


@pytest.mark.parametrize("calls", [1, 5])
def test_page_ins_are_shown_whole(calls: int) -> None:
    steps = [step(n, rows(f"t{n}", 150 + 900 * (n == 0))) for n in range(4)]
    before = plan(talk(*steps), {})
    answer = ask(talk(*steps), calls, handle="r0", end=10**6)
    asides = [step(n, answer.text, paged_in=True) for n in range(calls)]
    after = talk(*steps, [call for call, _ in asides], [result for _, result in asides])
    planned = plan(after, before)
    assert tokens_of(answer.text) > BUDGET / 5 / calls
    assert not any(handle.startswith("p") for handle in planned)
    assert after.tokens(planned) <= BUDGET


@pytest.mark.parametrize("between", ["\n", " "])
def test_a_search_goes_on_to_every_match(between: str) -> None:
    text = between.join(f"İ {n} {'Needle(' * (n % 7 == 0)}{n};" for n in range(3000))
    conversation, found, start = talk(step(1, text)), "", ["0"]
    while start:
        answer = ask(conversation, handle="r1", search="nEEdle(", start=start[0]).text
        assert tokens_of(answer) < BUDGET / 8
        for at, part in re.findall(r"\[at (\d+)]\n(.{9})", answer, re.DOTALL):
            assert text.startswith(part, int(at))
        found, start = found + answer, re.findall(r"give start (\d+)", answer)
    assert all(f"Needle({n};" in found for n in range(0, 3000, 7))
    assert "no match" in ask(conversation, handle="r1", search="N.*dle").text


def test_images_come_back_if_they_fit() -> None:
    conversation = talk(step(1, "", media=1), step(2, "Many.", media=9))
    assert "9 images" in plan(conversation, {})["r2"]
    assert ask(conversation, handle="r1").media_of == "r1"
    answer = ask(conversation, handle="r2")
    assert not answer.media_of
    assert "do not fit" in answer.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "Give handle"),
        ("[" * 100_000, "Give handle"),
        ('{"handle": "r1", "query": "x"}', "query"),
        ('{"handle": "r1", "start": -1}', "start"),
        ('{"handle": "r1", "start": 999999}', "characters"),
        ('{"handle": "r1", "start": 9, "end": 2}', "characters"),
        ('{"handle": "r7"}', "Last paged out: r1"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_page_in_is_told_why(arguments: str, said: str) -> None:
    answer = page_in(talk(step(1, rows("a", 900))), {"r1": "[r1]"}, arguments)
    assert answer.failed
    assert said in answer.text


def test_a_page_in_with_no_room_says_so() -> None:
    answer = ask(replace(talk(step(1, rows("a", 900))), budget=FIXED + 50), handle="r1")
    assert answer.failed
    assert "no room" in answer.text
