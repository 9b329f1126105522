"""From the memory key that an agent says to the one that the ledger holds."""

import re

from hkos.abi.errors import Invalid

_BARRED = re.compile(r"[*\x00-\x1f\x7f-\x9f]")


def own(domain: str, agent: str) -> str:
    return f"{domain}/{agent}/"


def pattern(domain: str, agent: str, key: str) -> str:
    """`shared/…` belongs to the domain, and any other key to the agent."""
    return f"{domain}/{key}" if key.startswith("shared/") else own(domain, agent) + key


def exact(domain: str, agent: str, key: str, lender: str | None = None) -> str:
    if _BARRED.search(key):
        raise Invalid("a memory key may not hold * or a control character")
    if lender is None or lender == domain:
        return pattern(domain, agent, key)
    if "/" in lender or not key.startswith("shared/"):
        raise Invalid("only shared/ keys can be read from another domain, given by its name")
    return f"{lender}/{key}"
