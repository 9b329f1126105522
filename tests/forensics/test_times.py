import time
from argparse import ArgumentTypeError

import pytest

from hkos.cli.options.reading import since, until

NOON_S = 1_935_662_400  # 2031-05-04 12:00 UTC


@pytest.fixture(autouse=True)
def berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "start_s", "length_s"),
    [
        ("2031-05-04T12:00:00Z", 0, 1),
        ("2031-05-04 12:00 UTC", 0, 60),
        ("2031-05-04T17:30+05:30", 0, 60),
        ("2031-05-04 7:00:00 -0500", 0, 1),
        ("2031-05-04 14:00", 0, 60),
        ("2031-05-04 14:00:00.250", 0.25, 0.001),
        ("2031-05-04", -14 * 3600, 86_400),
        ("2031-03-30", -(35 * 24 + 13) * 3600, 23 * 3600),
    ],
)
def test_a_time_names_as_long_a_period_as_it_is_exact(text, start_s, length_s):
    assert since(text) == NOON_S * 10**9 + round(start_s * 1e9)
    assert until(text) + 1 - since(text) == round(length_s * 1e9)


def test_spans_count_back_from_now(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: NOON_S * 10**9)
    for text, seconds in {"now": 0, "2h": 7200, "1h30m": 5400, "1.5d ago": 129_600}.items():
        assert since(text) == until(text) == (NOON_S - seconds) * 10**9
    assert since("99999w") == 0


def test_days_have_names():
    assert until("yesterday") + 1 == since("today") == since("0:00")


@pytest.mark.parametrize("text", ["", "2", "2x", "Z", "2031-13-01", "25:00", "04/05/2031"])
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(ArgumentTypeError, match="write it like"):
        since(text)
