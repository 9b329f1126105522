"""Where a call's targets came from, as the gate finds it and the approver reads it."""

from typing import Literal

from msgspec import Struct

Source = Literal["user", "policy", "trusted field", "memory", "tool", "model", "nowhere"]


class Origin(Struct, frozen=True, omit_defaults=True):
    argument: str
    """Its path, such as `recipients[1]`."""
    value: str
    trusted: bool
    source: Source
    """Where the value first appeared."""
    name: str = ""
    """Which tool, field or memory key."""
    call: str = ""
    """The call whose records hold that content, if the kernel saw it arrive."""
    excerpt: str = ""
    """The text around it."""
