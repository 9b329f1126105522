"""LoCoMo: long conversations, and questions that name the turns that answer them."""

from pathlib import Path

from msgspec import Struct

from hkos.abi.errors import Invalid
from hkos_bench import recordings

CATEGORIES = (1, 2, 3, 4)
"""The fifth is of questions that the conversation does not answer."""


class Turn(Struct, frozen=True):
    dia_id: str
    speaker: str
    text: str
    blip_caption: str | None = None
    """Of a photo that was sent with it."""

    @property
    def said(self) -> str:
        return f"{self.speaker}: {self.text} {self.blip_caption or ''}".strip()


class Session(Struct, frozen=True):
    date_time: str
    turns: list[Turn]


class Question(Struct, frozen=True):
    question: str
    category: int
    evidence: list[str] = []


class Conversation(Struct, frozen=True):
    id: str
    sessions: list[Session]
    qa: list[Question]

    @property
    def turns(self) -> list[tuple[Turn, list[str]]]:
        return [(turn, tags(each, turn)) for each in self.sessions for turn in each.turns]

    @property
    def questions(self) -> list[Question]:
        """Less those whose evidence is missing, or names a turn that there is not."""
        known = {turn.dia_id for turn, _ in self.turns}
        asked = (each for each in self.qa if each.category in CATEGORIES)
        return [each for each in asked if each.evidence and known.issuperset(each.evidence)]


def tags(session: Session, turn: Turn) -> list[str]:
    return [turn.speaker, session.date_time]


def load(folder: Path) -> list[Conversation]:
    files = recordings.read(folder, "locomo", Conversation)
    if not (usable := [each for found in files.values() for each in found if each.questions]):
        raise Invalid(f"no conversation in {folder} has a question with evidence")
    return usable
