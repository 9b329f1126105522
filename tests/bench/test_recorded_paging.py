import gzip
import json
from pathlib import Path
from typing import Any

import pytest

from hkos_bench.paging import recorded, scoring

Json = dict[str, Any]
TOOLS = [{"type": "function", "function": {"name": "sh", "parameters": {"type": "object"}}}]


def turn(command: str, result: str) -> list[Json]:
    call = {"name": "sh", "arguments": json.dumps({"command": command})}
    return [
        {"role": "assistant", "tool_calls": [{"id": "0", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "0", "content": result},
    ]


def test_names_are_paths_and_identifiers() -> None:
    found = scoring.names("then open src/shop/cart.py and call addItem or max_size.")
    assert found == {"src/shop/cart.py", "shop", "cart.py", "cart", "addItem", "max_size"}
    found = scoring.names("Some words. Then total(rows[0], limit=cost)")
    assert found == {"total", "rows", "limit"}
    assert scoring.place("cart.py", "test_cart.py, /cart.py") == 15
    assert scoring.place("max_size", "max_sizes") == -1


def test_only_an_unchanged_beginning_is_billed_at_a_tenth() -> None:
    def billed(*requests: str) -> float:
        model = scoring.Model([])
        for words in requests:
            model({"messages": [{"content": word} for word in words.split()]})
        return model.score.billed

    once = billed("one two")
    assert billed("one two", "one two") == pytest.approx(1.1 * once)
    assert billed("one two", "six two") == pytest.approx(2 * once - 0.9 * billed(""))


def test_a_hidden_name_faults_and_is_billed(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HKOS_HOME", "")  # A scratch kernel points the SDK at itself.
    monkeypatch.setenv("HKOS_SOCKET", "")
    listing = "".join(f"part_{n:05}.txt\n" for n in range(9000))
    runs: list[Json] = [
        {
            "id": name,
            "domain": "code",
            "labels": {},
            "tools": TOOLS,
            "messages": [
                {"role": "user", "content": "Tidy up."},
                *turn("ls", listing),
                *turn(f"cat {name}", "Nothing."),
                {"role": "assistant", "content": "Done."},
            ],
        }
        for name in ("part_04500.txt", "part_00000.txt", "made_up.txt")
    ]
    (tmp_path / "swe.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, runs)).encode())
    )
    report = recorded.run(tmp_path)
    hidden, shown, invented = report.tables["Each run"]
    assert [run["faults"] for run in (hidden, shown, invented)] == [1, 0, 0]
    assert float(hidden["billed"] or 0) > float(shown["billed"] or 0) + 1000
    assert report.figures["fault_rate"] == report.figures["simple_fault_rate"] == 1 / 9
    assert report.figures["lost_word_rate"] == 1 / 9
    assert report.figures["uncured_faults"] == 0
    assert report.figures["largest_prompt"] < recorded.BUDGET
