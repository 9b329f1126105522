"""An agent whose own calls outgrow its budget."""

import itertools
import json

import pytest

from tests.gateway_paging.agents import AGENTS
from tests.gateway_paging.conftest import BUDGET
from tests.gateway_paging.server import Turn

ROADS = [
    ("chat", "chat"),
    ("responses", "responses"),
    ("messages", "messages"),
    ("chat", "messages"),
    ("messages", "responses"),
]


def write(agent, model, n, words=500):
    """A step whose call has two tokens a word. Gives the request that led to it."""
    text = f"{'words ' * (words // 2)}the plan is number {n}! {'words ' * (words // 2)}"
    model.play(Turn(f"Step {n}.", [("read", {"text": text})], thinks=True))
    agent.answer(agent.ask().calls[0][0], f"Wrote part {n}!")
    (seen,) = model.seen
    assert len(json.dumps(seen.body, separators=(",", ":"))) < 3.2 * BUDGET
    return seen


@pytest.mark.parametrize(("door", "backend"), ROADS)
def test_old_steps_go_whole_and_can_be_read_again(paged, model, door, backend):
    agent = AGENTS[door](paged, backend, goal="Write it all.")
    seen = [write(agent, model, n) for n in range(1, 7)]
    model.play(Turn("Half is done."))
    agent.ask()
    agent.say("Go on, in French.")
    seen += [write(agent, model, n) for n in range(7, 21)]
    breaks = sum(b.rows[: len(a.rows)] != a.rows for a, b in itertools.pairwise(seen))
    assert 2 <= breaks <= 6

    asks = [{"handle": "s1", "search": "plan is number 3!"}, {"handle": "r9"}]
    model.play(Turn(calls=[("page_in", ask) for ask in asks]))
    agent.ask()
    cold, warm = model.seen
    assert [text.split(": ")[-1] for text in cold.of("user")] == [
        "Write it all.",
        "Go on, in French.",
    ]
    assert cold.of("result")[-1] == "Wrote part 20!"
    assert "your earlier steps" in cold.of("result")[1]
    for lost in ("words the plan is number 3!", "Wrote part 9!"):
        assert lost not in json.dumps(cold.body)
        assert lost in warm.text


@pytest.mark.parametrize(("door", "backend"), ROADS[:3])
def test_one_call_that_is_past_the_budget_does_not_end_the_run(paged, model, door, backend):
    agent = AGENTS[door](paged, backend)
    write(agent, model, 1, words=BUDGET)
    assert "Wrote part 1!" in write(agent, model, 2).text


def test_what_a_user_says_beside_a_result_stays(paged, model):
    agent = AGENTS["messages"](paged, "messages")
    write(agent, model, 1)
    agent.history[-1]["content"].append({"type": "text", "text": "Never delete anything."})
    *_, last = (write(agent, model, n) for n in range(2, 12))
    assert "page_in" in last.of("call")
    assert "Never delete anything." in last.of("user")
