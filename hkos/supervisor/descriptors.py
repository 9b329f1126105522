"""How many descriptors a process and its children may hold."""

import resource


def raise_limit() -> None:
    """The usual soft limit of 1,024 is fewer than 500 streams need."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
