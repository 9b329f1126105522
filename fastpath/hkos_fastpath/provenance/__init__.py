"""Where each target of a call came from. It is deterministic, and does no I/O."""
