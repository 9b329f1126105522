"""Deciding recorded calls again. Verdicts hang on budgets that teams share, so operators only."""

from collections.abc import Iterator

from hkos.reader.queries import Query
from hkos_policies.schema import Config
from hkos_userland.forensics.replay import again, otherwise
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.view import View


class Replay(Query[again.Replayed], frozen=True):
    tasks: list[str]

    def rows(self, view: View) -> Iterator[again.Replayed]:
        yield again.replay(view.unfiltered("replay the log"), self.tasks)


class WhatIf(Query[otherwise.Outcome], frozen=True):
    config: Config
    selection: Selection

    def rows(self, view: View) -> Iterator[otherwise.Outcome]:
        source = view.unfiltered("try another policy on the log")
        yield otherwise.whatif(source, self.config, self.selection)
