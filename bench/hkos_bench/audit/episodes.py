"""Recorded tau-bench episodes through the gateway: what the log keeps of them, and their replay."""

import tempfile
import tomllib
from collections import Counter
from importlib.resources import files
from pathlib import Path

from hkos.abi.errors import Unavailable
from hkos.home import Home
from hkos_bench import recordings
from hkos_bench.recordings import Episode
from hkos_bench.report import progress
from hkos_policies import loader
from hkos_userland.forensics.reader import reading
from hkos_userland.forensics.replay.again import replay
from hkos_userland.forensics.replay.otherwise import whatif

METHOD = (
    "Episodes are replayed, and no model runs: every recorded tau-bench turn goes through the"
    " gateway of a real kernel, under a policy of prices, rules, targets and a budget, and the"
    " episode goes on as recorded after a refusal. divergences counts the calls that hkos audit"
    " replay decides differently or cannot decide, and those that hkos audit whatif changes under"
    " the very policy that was in force. stored_vs_requests is the size of every file in the state"
    " folder, once the kernel has stopped and the log has been read, over that of the request"
    " bodies."
)
AT_MOST = {"divergences": 0, "stored_vs_requests": 0.2}

RISK_PER_EPISODE = 30
"""Short of what a desk of bookings needs, so that a budget has verdicts to give."""


def measure(data: Path) -> dict[str, float]:
    episodes = recordings.load(data, "tau")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        turns, sent_bytes = play(episodes, folder)
        with reading(home := Home(folder / "state")) as log:
            again, same = replay(log), whatif(log, loader.load(folder / "hkos.toml"))
            recorded = sum(
                record.sealed.keys() >= {"prompt", "reply"} for _, record in log.records()
            )
        stored = stored_bytes(home)
    if recorded != turns:
        raise Unavailable(f"{turns} turns were played, and yet the log has {recorded}")
    return {
        "divergences": len(again.differences) + sum(again.undecided.values()) + len(same.changes),
        "stored_vs_requests": stored.total() / sent_bytes,
        "episodes": len(episodes),
        "requests": turns,
        "request_bytes": sent_bytes,
        **{f"replayed_{verdict}": count for verdict, count in sorted(again.agreed.items())},
        **{f"stored_{part}_bytes": size for part, size in sorted(stored.items())},
    }


def play(episodes: list[Episode], folder: Path) -> tuple[int, int]:
    """How many requests they made, and of how many bytes."""
    agents = {
        desk: {"tools": ["*"], "risk_budget": f"{count * RISK_PER_EPISODE}/day"}
        for desk, count in Counter(episode.domain for episode in episodes).items()
    }
    rules, turns = tomllib.loads((files("hkos_bench") / "suites" / "tau.toml").read_text()), 0
    progress(f"playing {len(episodes)} episodes")
    with recordings.stage(rules | {"agents": agents}, folder) as stage:
        for episode in episodes:
            for n, line in enumerate(episode.messages):
                if n and line["role"] == "assistant":
                    stage.play(episode.domain, episode.messages[:n], line, episode.tools)
                    turns += 1
        return turns, stage.sent_bytes


def stored_bytes(home: Home) -> Counter[str]:
    """By the part of the state folder that they are in."""
    sizes = Counter[str]()
    for file in filter(Path.is_file, home.root.rglob("*")):
        top, *below = file.relative_to(home.root).parts
        sizes[top if below else "other"] += file.stat().st_size
    return sizes
