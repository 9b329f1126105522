"""Stock agents, written on the public SDK alone."""
