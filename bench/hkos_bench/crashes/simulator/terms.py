"""The policies of the simulated host, in a form that the oracle can read without the kernel."""

from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

from msgspec import convert, msgpack

from hkos_fastpath.calls import Adopt
from hkos_policies import policy
from hkos_policies.schema import Config

DOMAINS = {"sales": "shop", "refunds": "shop", "audits": "bank"}
"""Of each agent."""
TOOLS = ("pay", "ship", "wire", "fetch", "peek")
"""`ship` is idempotent, `wire` is public and the shop's own, and the last two only read."""
APPROVE_ABOVE, TOKENS = 50, 3000
WINDOW_NS = 3600 * 10**9


@dataclass(frozen=True)
class Terms:
    host: int
    """A total. The other limits are for an hour."""
    domain: int
    agent: int
    lends: bool
    """Whether the shop lets the bank call `wire` and read its shared memory."""

    @classmethod
    def draw(cls, random: Random) -> "Terms":
        limits = map(random.choice, ((300, 3000), (150, 600), (100, 400)))
        return cls(next(limits), next(limits), next(limits), lends=random.random() < 0.5)

    def limit(self, level: str) -> int:
        return int(getattr(self, level.partition(" ")[0]))

    def compiled(self) -> Adopt:
        """A copy for each process, since a reload overwrites it."""
        return msgpack.decode(encoded(self), type=Adopt)


@cache
def encoded(terms: Terms) -> bytes:
    effect = {"python": "bank:run", "risk": "args.amount", "targets": ["account"]}
    effect["approve_if"] = f"args.amount > {APPROVE_ABOVE}"
    reader = {"python": "bank:run", "effect": "read"}
    share = {"to": "bank", "tools": ["wire"], "memory": ["shared/*"]}
    domain = {"risk_budget": f"{terms.domain}/hour"}
    tables: dict[str, Any] = {
        "kernel": {"risk_budget": terms.host, "approval_expiry": "1h"},
        "models": {"default": {"url": "http://model.invalid/v1"}},
        "domains": {"shop": domain | {"shares": [share] * terms.lends}, "bank": domain},
        "agents": {
            agent: {
                "domain": home,
                "tools": [t for t in TOOLS if t != "wire" or home == "shop" or terms.lends],
                "risk_budget": f"{terms.agent}/hour",
                "token_budget": TOKENS,
            }
            for agent, home in DOMAINS.items()
        },
        "tools": {
            "pay": effect,
            "ship": effect | {"idempotent": True},
            "wire": effect | {"domain": "shop", "public": True},
            "fetch": reader,
            "peek": reader | {"confidential": True},
        },
    }
    config = convert(tables, Config)
    return msgpack.encode(Adopt(config, policy.build(config)))
