"""Who is asking, and the part of the policy that is theirs to see. No I/O."""

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi.policy import Policy, closest, covers


class Viewer(Struct, frozen=True):
    operator: bool
    uses: list[str] = []
    approves: list[str] = []

    @classmethod
    def under(cls, policy: Policy, uid: int) -> "Viewer | None":
        """None for a stranger."""
        uses, approves = (
            [domain for domain, uids in role.items() if uid in uids]
            for role in (policy.users, policy.approvers)
        )
        operator = uid in policy.operators
        return cls(operator, uses, approves) if operator or uses or approves else None

    def sees(self, domain: str) -> bool:
        return self.operator or domain in self.uses or domain in self.approves

    def sees_rule(self, policy: Policy, tool: str) -> bool:
        """The rules of a tool are its owner's, or else theirs whose agents may call it."""
        if owners := closest(policy.owners, tool):
            return self.sees(owners[0])
        mine = (rule for rule in policy.agents.values() if self.sees(rule.domain))
        granted = (grant for rule in mine for grant in rule.grants.get("call", ()))
        return self.operator or any(covers(grant, tool) or covers(tool, grant) for grant in granted)

    def observed(self, policy: Policy) -> list[str]:
        """Its agents that are in observe mode."""
        return [n for n, rule in policy.agents.items() if rule.observe and self.sees(rule.domain)]

    def part_of(self, policy: Policy) -> Policy:
        agents = {
            name: replace(rule, confinement=_without_tool_code(rule.confinement))
            for name, rule in policy.agents.items()
            if self.sees(rule.domain)
        }
        return Policy(
            agents=agents,
            tools={
                name: rule for name, rule in policy.tools.items() if self.sees_rule(policy, name)
            },
            hold_ns=policy.hold_ns,
            owners={name: by for name, by in policy.owners.items() if self.sees(by[0])},
            operators=policy.operators,
            users={name: uids for name, uids in policy.users.items() if self.sees(name)},
            approvers={name: uids for name, uids in policy.approvers.items() if self.sees(name)},
        )


OWNER = Viewer(operator=True)


def _without_tool_code(confinement: dict[str, object]) -> dict[str, object]:
    """It lists where every team's tools lie."""
    return {key: value for key, value in confinement.items() if key != "tool_code"}
