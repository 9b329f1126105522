"""One question's working memory: the stories that it has read, and the graph so far."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from hkos_userland.forensics.causes.graph import Link, Step
from hkos_userland.forensics.causes.lookups import Lookups
from hkos_userland.forensics.causes.moments import Moment, moments
from hkos_userland.forensics.causes.story import BEHIND, Story
from hkos_userland.forensics.selection import Numbered, Selection
from hkos_userland.forensics.view import View

POOL_NS = 600 * 10**9
"""How long a conversation stays open, so that a call at /mcp may have come from it."""

GONE = {
    "erased": "Erased content cannot be searched, so a trail may end early.",
    "retired": "Retired records have left the log's folder, so a trail may end early.",
    "absent": "Some content is not in this bundle, is another domain's, or was never recorded.",
}


class Inquiry:
    def __init__(self, view: View, ahead: int) -> None:
        self.log, self.ahead = Lookups(view), ahead
        self.moments: dict[str, Moment] = {}
        self.links: dict[tuple[str, str], Link] = {}
        self.notes: dict[str, None] = {}
        self._stories: dict[str, list[Story]] = {}
        self._pools: dict[tuple[int, tuple[str, ...], bool], list[Numbered]] = {}

    def story(self, moment: Moment) -> Story:
        stories = self._stories.setdefault(self.log.lineage(moment.record.task)[0], [])
        if not (story := next((each for each in stories if each.covers(moment.seq)), None)):
            stories.append(story := Story(self.log, moment.seq, moment.record, self.ahead))
            if story.cut_behind:
                self.note(f"Only {BEHIND} records of task {story.root} were searched for sources.")
            if story.headless:
                self.note(GONE["retired"])
        return story

    def settled(self, moment: Moment) -> Moment:
        """As its own story has it."""
        return self.story(moment).own(moment) if moment.record.task else moment

    def pool(self, moment: Moment, kinds: tuple[str, ...], *, later: bool) -> Iterator[Moment]:
        """Across /mcp, nearest first: a key's calls there if `moment` is in one of its
        conversations, and its conversations if `moment` is such a call."""
        if (asked := (moment.seq, kinds, later)) not in self._pools:
            self._pools[asked] = self._pool(moment, kinds, later)
        for found in self._pools[asked]:
            yield from moments(self.log, *found)

    def add(self, moment: Moment) -> None:
        self.moments.setdefault(moment.id, moment)
        if moment.gone:
            self.note(GONE[moment.gone])

    def join(self, cause: Moment, effect: Moment, link: Link) -> None:
        self.add(cause)
        self.add(effect)
        known = self.links.get((cause.id, effect.id))
        if known is None or known.kind == "exposed":
            self.links[cause.id, effect.id] = link

    def note(self, text: str) -> None:
        self.notes[text] = None

    def steps(self) -> list[Step]:
        return [m.step(self.log) for m in sorted(self.moments.values(), key=lambda m: m.order)]

    def _pool(self, moment: Moment, kinds: tuple[str, ...], later: bool) -> list[Numbered]:
        log, record = self.log, moment.record
        mine = log.task(record.task)
        if not record.task or log.confined(record.task):
            return []
        near = Selection(agent=record.agent, kinds=kinds)
        near = replace(near, since_ns=moment.at_ns - POOL_NS, until_ns=moment.at_ns + POOL_NS)
        found = (
            log.view.records(replace(near, first=moment.seq + 1))
            if later
            else log.back(near, moment.seq)
        )
        records = [*islice(found, self.ahead if later else BEHIND)]
        log.learn_starts(tasks := {other.task for _, other in records})
        pooled = log.pooled(record.task)

        def across(id: str) -> bool:
            # A conversation of one request has no start, so its key is not on record.
            theirs = log.task(id)
            return not (mine and theirs and mine.key != theirs.key) and log.pooled(id) != pooled

        partners = set(filter(across, tasks))
        return [each for each in records if each[1].task in partners]
