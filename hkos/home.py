"""Where things are in the state folder."""

from pathlib import Path


class Home:
    def __init__(self, root: Path, lobby: Path | None = None) -> None:
        self.root, self.guest = root, lobby is not None
        """A guest cannot enter `root`, which is another user's, and has only `doors`."""
        self.audit = root / "audit"
        self.payloads = root / "payloads"
        self.keys = root / "keys"
        self.witness = root / "witness"
        self.snapshots = root / "snapshots"
        self.index = root / "index"
        self.run = root / "run"
        self.links = self.run / "links"
        self.doors = lobby or self.run / "doors"
        """What clients need. For a kernel that serves several users, it leads out of `root`."""
        self.gate_socket = self.doors / "gate.sock"
        self.runs_socket = self.doors / "runs.sock"
        self.operator_socket = self.doors / "operator.sock"
        self.workspaces = root / "workspaces"
        """The caller's own, whoever's the kernel is."""

    @classmethod
    def find(cls) -> "Home":
        from hkos.lobby import find  # The core is told its folder, and does without this.

        return find()
