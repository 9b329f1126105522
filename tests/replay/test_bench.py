"""The recorded episodes of `hkos bench audit`."""

from hkos_bench.audit import episodes
from tests.bench.test_replays import save, turn


def test_a_long_conversation_is_stored_once_and_replays(tmp_path):
    messages = [{"role": "system", "content": " ".join(map(str, range(20_000)))}]
    for amount in (10, 10, 100, 200, 10, 10):
        messages += turn("send_certificate", {"user_id": "7", "amount": amount})
    desk = {"id": "0", "domain": "desk", "messages": messages, "labels": {}}
    save(tmp_path / "tau_tiny.jsonl.gz", [desk])
    figures = episodes.measure(tmp_path)
    assert (figures["divergences"], figures["requests"], figures["replayed_refused"]) == (0, 6, 3)
    assert 0 < figures["stored_payloads_bytes"] < 1.2 * figures["request_bytes"] / 6
    stored = sum(size for name, size in figures.items() if name.endswith("_bytes"))
    assert (
        figures["stored_vs_requests"]
        == (stored - figures["request_bytes"]) / figures["request_bytes"]
    )
