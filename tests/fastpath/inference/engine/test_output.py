import pytest

from hkos.abi.chat import Function, Prompt, ToolSpec, Usage
from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine.output import Reader

HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize(
    ("written", "stops", "text"),
    [
        ("né 🙂 END more", ["END"], "né 🙂 "),
        ("aaab", ["aab"], "a"),
        ("one two", ["two", "e t"], "on"),
        ("almost EN", ["END"], "almost EN"),
        ("<b>no tools, so no call</b>", [], "<b>no tools, so no call</b>"),
    ],
)
def test_text_is_the_same_however_it_is_cut(written: str, stops: list[str], text: str) -> None:
    raw = written.encode()
    for size in range(1, len(raw) + 1):
        reader, heard = Reader(Prompt(HELLO, stop=stops)), ""
        for at in range(0, len(raw), size):
            heard += "" if reader.stopped else reader.feed(raw[at : at + size])
        assert heard + reader.flush() == reader.reply(Usage(1, 1), cut_off=False).text == text


def test_a_call_is_kept_from_the_stream_and_from_stops() -> None:
    reader = Reader(Prompt(HELLO, [ToolSpec(Function("f"))], stop=["1"]))
    assert reader.feed(b'<tool_call>{"name": "f", "arguments": {"a": 1.50}}') + reader.flush() == ""
    [call] = reader.reply(Usage(1, 1), cut_off=False).tool_calls
    assert (call.name, call.arguments) == ("f", '{"a": 1.50}')


@pytest.mark.parametrize("stops", [["x"] * 65, ["x" * 257]])
def test_stops_are_bounded(stops: list[str]) -> None:
    with pytest.raises(Invalid, match="stop"):
        Reader(Prompt(HELLO, stop=stops))
