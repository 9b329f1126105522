"""What the supervisor hands a fast-path process. Each gets only what its services need."""

from msgspec import Struct
from msgspec.structs import force_setattr

from hkos_policies.schema import Config


class Settings(Struct, frozen=True):
    config: Config
    secrets: dict[str, str]
    """Providers' keys, by model."""
    descriptors: dict[str, int]
    """`gate`, `runs` and `http` are listening. `spawner`, `embedder` and `engine MODEL` are dial
    lines, and `proxy` is the answering end of one."""
    cache_secret: bytes = b""
    """From which each domain's mark in a server's cache is made."""
    server_secrets: dict[str, str] = {}
    """MCP servers' keys, by server."""
    webhook: str | None = None
    port: int = 0
    """The gateway's, which no proxy may lead to."""
    embedder: str = ""
    """Marks the vectors of memory's embedding model. Empty if it has none."""


def overwrite(held: Struct, new: Struct) -> None:
    """Make `held` equal `new` in place, since many objects hold it, or one of its tables."""
    for name in held.__struct_fields__:
        mine, theirs = getattr(held, name), getattr(new, name)
        if not isinstance(mine, dict):
            force_setattr(held, name, theirs)
        elif mine is not theirs:
            mine.clear()
            mine.update(theirs)
