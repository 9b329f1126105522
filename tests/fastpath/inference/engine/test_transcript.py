import pytest

from hkos.abi.chat import Function, Message, Prompt, ToolSpec
from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine.transcript import turns

TOOLS = [ToolSpec(Function("f", "Does it."))]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY: list[Message] = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "done"},
    {"role": "user", "content": "Thanks."},
]


def test_a_history_becomes_plain_turns() -> None:
    assert turns(Prompt(HISTORY)) == [
        ("system", "Be brief."),
        ("user", "a\nb"),
        ("assistant", '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'),
        ("user", "Result of f: done\n\nThanks."),
    ]


@pytest.mark.parametrize("choice", ["auto", "none", "required", "f"])
def test_each_request_extends_the_one_before(choice: str) -> None:
    whole = str(turns(Prompt(HISTORY, TOOLS)))
    assert whole.index("Be brief.") < whole.index("Does it.")
    for length in range(1, len(HISTORY)):
        assert whole.startswith(str(turns(Prompt(HISTORY[:length], TOOLS, choice)))[:-3])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "narrator", "content": "a"}, "narrator"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "input_audio"),
        ({"role": "user", "content": 5}, "content"),
        ({"role": "assistant", "tool_calls": [{}]}, "function"),
    ],
)
def test_what_cannot_be_rendered_is_refused_by_name(message: Message, cause: str) -> None:
    with pytest.raises(Invalid, match=cause):
        turns(Prompt([message]))
