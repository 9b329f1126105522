"""What the gate asks of a task's page table. A table says where content lies, and holds none."""

from msgspec import Struct

from hkos.abi.syscalls.context import Fault, Stats
from hkos_fastpath.context.paging.slots import Outdated, Slot
from hkos_fastpath.context.paging.tuning import Tuning


class Mapping(Struct, frozen=True, omit_defaults=True, gc=False):
    """One page of one context. Frozen, so forks share it. Stored, so fields are never renamed."""

    name: str
    key: str
    """The ledger's. It is a key of memory unless it lies in a task's scratch."""
    version: int = 0
    size_bytes: int = 0
    tokens: int = 0
    """What it takes in a prompt."""
    ring: int = 2
    importance: float = 0.5
    turns: bool = False
    order: int = 0
    """Rises with each name that is mapped. The table sets it."""
    brief: int = 0
    """If it is compacted, the most tokens that its summary may have."""
    focus: str = ""
    summary: str = ""
    """The key of that summary. Without one, as after a change, it is extracted when needed."""

    @property
    def own(self) -> bool:
        return self.key[0] == "~"

    @property
    def tainted(self) -> bool:
        return self.ring == 3


class Image(Struct, frozen=True, omit_defaults=True):
    """A whole table, or what has changed in one. Stored, so fields are never renamed."""

    mappings: list[Mapping] = []
    slots: list[Slot] = []
    removed: list[str] = []
    step: int = 0
    phase: int = 0
    marked: bool = False


class Operation(Struct, frozen=True, omit_defaults=True, tag=True):
    pass


class Find(Operation, frozen=True):
    addresses: list[str]


class Place(Operation, frozen=True):
    """A new page, in place of any of its name."""

    mapping: Mapping
    load: bool


class Amend(Operation, frozen=True):
    """The same page, described anew."""

    mapping: Mapping
    why: Outdated | None = None
    """Set if its source has changed."""


class Lose(Operation, frozen=True):
    """The source of a page is gone, or may no longer be read."""

    name: str


class Use(Operation, frozen=True):
    names: list[str]
    missed: bool = False
    amended: list[Mapping] = []
    """Those that are to be described anew, if all can come in so."""


class Count(Operation, frozen=True):
    """With no `fault`, a refusal that protected a ring."""

    fault: Fault | None = None


class Pin(Operation, frozen=True):
    names: list[str]
    steps: int | None


class Evict(Operation, frozen=True):
    names: list[str]
    drop: bool


class Prefetch(Operation, frozen=True):
    """Names those that are resident now."""

    names: list[str]
    confidence: float
    revoke: bool
    new_phase: bool


class Fit(Operation, frozen=True):
    """Leave so many tokens free. Gives the resident pages in a prompt's order, and names the
    pinned ones."""

    spare: int


class Step(Operation, frozen=True):
    pass


class Measure(Operation, frozen=True):
    last_steps: int | None


class Dump(Operation, frozen=True):
    pass


class Load(Operation, frozen=True):
    image: Image


class Inherit(Operation, frozen=True):
    """Share a parent's pages, but for those of keys that no pattern in `readable` covers."""

    parent: str
    parent_window: int
    readable: list[str]


AnyOperation = (
    Find | Place | Amend | Lose | Use | Count | Pin | Evict | Prefetch | Fit | Step | Measure
    | Dump | Load | Inherit
)  # fmt: skip


class Request(Struct, frozen=True):
    call: str
    task: str
    scratch: str
    window: int
    tuning: Tuning
    operation: AnyOperation


class Outcome(Struct, frozen=True, omit_defaults=True):
    mappings: list[Mapping] = []
    names: list[str] = []
    """Those that were evicted, but for `Prefetch` and `Fit`."""
    faults: dict[str, Fault] = {}
    stats: Stats | None = None
    image: Image = Image()
