"""From the memory key that an agent says to the one that the ledger holds."""

import re

from hkos.abi.errors import Denied, Invalid
from hkos.abi.policy import covers
from hkos.abi.tasks import Task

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


def said(key: str) -> str:
    """The way back, for a key or a prefix of some domain."""
    rest = key.partition("/")[2]
    return rest if rest.startswith("shared/") else rest.partition("/")[2]


def within(task: Task, prefix: str, lender: str | None) -> list[str]:
    """The ledger's prefixes for one that an agent says. A short one takes in `shared/` too."""
    prefixes = [prefix]
    if "shared/".startswith(prefix):
        prefixes = [prefix, "shared/"] if lender in (None, task.domain) else ["shared/"]
    return [exact(task.domain, task.agent, each, lender) for each in dict.fromkeys(prefixes)]


def readable(task: Task, prefixes: list[str]) -> list[str]:
    """Keys and patterns, none inside another, for what the task may read under `prefixes`."""
    found = set()
    for grant in (held.resource for held in task.capabilities if held.right == "read"):
        for prefix in prefixes:
            if grant.startswith(prefix):
                found.add(grant)
            elif grant.endswith("*") and covers(grant, prefix):
                found.add(f"{prefix}*")
    if not found:
        raise Denied(
            f'task {task.id} of agent "{task.agent}" has no right to read any key under'
            f' "{prefixes[0]}"; see hkos ps {task.id}'
        )
    return [each for each in sorted(found) if not any(covers(o, each) for o in found - {each})]
