"""`hkos bench paging`: that the trace is as described, and that the pager is measured rightly."""

import json
from collections import Counter
from itertools import pairwise
from statistics import fmean, median

import pytest

from hkos.cli import main
from hkos_bench.paging import command
from hkos_bench.paging.runs import Setup, play
from hkos_bench.paging.trace import Reading, generate

TRACE = generate(0, Reading())


def test_the_trace_has_the_stated_shape():
    sizes = TRACE.tokens.values()
    assert (len(sizes), len(TRACE.steps)) == (2000, 240)
    assert 32 <= min(sizes) < max(sizes) <= 512
    assert (median(sizes), fmean(sizes)) == pytest.approx((128, 142), abs=5)
    assert [len(set(hot)) for hot in TRACE.hot] == [60] * 8
    assert [len(set(a) & set(b)) for a, b in pairwise(TRACE.hot)] == [20] * 7
    uses = [name for step in TRACE.steps for name in step]
    assert fmean(name in TRACE.control for name in uses) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("policy", ["lru", "fifo", "lfu"])
def test_the_pager_agrees_with_a_naive_simulator(policy):
    resident, last, uses, hits, effective = [], {}, Counter(), 0, []
    order = {
        "lru": last.get,
        "fifo": resident.index,
        "lfu": lambda name: (uses[name], last[name]),
    }[policy]

    def tokens(names):
        return sum(TRACE.tokens[name] for name in names)

    for step, needed in enumerate(TRACE.steps):
        hits += (found := len(set(needed) & set(resident)))
        resident += [name for name in needed if name not in resident]
        uses.update(needed)
        last.update({name: (step, place) for place, name in enumerate(needed)})
        while tokens(resident) > 8192:
            resident.remove(min(set(resident) - set(needed), key=order))
        live = tokens(name for name in resident if step - last[name][0] <= 12)
        effective.append(found / len(needed) * live / tokens(resident))
    outcome = play(TRACE, Setup(policy))
    assert (outcome.raw, outcome.effective) == pytest.approx(
        (hits / uses.total(), fmean(effective))
    )


def test_the_command_prints_the_four_tables(monkeypatch, capsys):
    monkeypatch.setattr(command, "SEEDS", range(1))
    monkeypatch.setattr("sys.argv", ["hkos", "bench", "paging", "--json"])
    with pytest.raises(SystemExit, match="0"):
        main()
    report = json.loads(capsys.readouterr().out)
    assert [title.split(":")[0] for title in report["tables"]][:4] == [
        f"Table {number}" for number in range(8, 12)
    ]
    assert report["figures"]["lru_raw_hit_rate"] == play(TRACE, Setup("lru")).raw
