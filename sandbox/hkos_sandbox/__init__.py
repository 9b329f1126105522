"""Confinement for tools, agents and the kernel's own less trusted processes."""
