"""Everything that runs outside the kernel: the SDK, stock agents and forensics."""
