"""What agents call the things that a server offers."""

import re
from hashlib import sha256

from hkos_policies.policy import server_of
from hkos_policies.schema import Config

MAX_CHARS = 64
READS = {"resources": "resources/read", "prompts": "prompts/get"}
"""`SERVER_resources` and `SERVER_prompts` are the kernel's own tools, which send these requests."""

_ODD = re.compile(r"[^\w-]", re.ASCII)
_MARK = re.compile(r"-[0-9a-f]{8}$")


def public(config: Config, server: str, name: str) -> str:
    """It depends on no other tool, so it stays the same whatever else comes and goes."""
    plain = f"{server}_{name}"
    reserved = name in READS or _MARK.search(name) or server_of(config, plain) != server
    if name and len(plain) <= MAX_CHARS and not (reserved or _ODD.search(name)):
        return plain
    stem = _ODD.sub("_", plain)
    if server_of(config, stem) != server:
        stem = f"{server}_{_ODD.sub('_', name).replace('_', '-')}"
    mark = sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{stem[: MAX_CHARS - 9]}-{mark}"


def read_by(config: Config, tool: str) -> str | None:
    """The request that `tool` stands for, if it is one of the kernel's own two."""
    server = server_of(config, tool)
    return READS.get(tool.removeprefix(f"{server}_")) if server else None
