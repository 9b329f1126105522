"""The recall benchmark, through a real kernel, on a host that cannot get the embedding model."""

from hkos_bench.memory import recall
from hkos_bench.memory.locomo import Conversation, Question, Session, Turn
from hkos_fastpath.inference.encoder import files


def test_it_goes_by_words_says_why_and_shows_what_tags_are_worth(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "installed", lambda: True)
    monkeypatch.setattr(files, "DEFAULT_MODEL", str(tmp_path))
    sessions = [
        Session("3 May", [Turn("1", "A", "I bought a kayak")]),
        Session("9 June", [Turn("2", "B", "It rained")]),
    ]
    asked = [Question("Who has a kayak?", 1, ["1"]), Question("What about June?", 2, ["2"])]
    report = recall.run([Conversation("c", sessions, asked)])
    assert (report.figures["recall_at_10"], report.figures["untagged_recall_at_10"]) == (1, 0.5)
    assert "cannot get the embedding model" in report.missing["vectors"]
