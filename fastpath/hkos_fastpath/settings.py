"""What the supervisor hands a fast-path process. Each gets only what its services need."""

from msgspec import Struct

from hkos_policies.schema import Config


class Settings(Struct, frozen=True):
    config: Config
    secrets: dict[str, str]
    """Providers' keys, by model."""
    descriptors: dict[str, int]
    """`gate` and `http` are listening. `spawner` and `engine MODEL` are dial lines."""
    server_secrets: dict[str, str] = {}
    """MCP servers' keys, by server."""
