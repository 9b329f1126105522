"""Turns the configuration into the policy that the core enforces."""

import re
from collections.abc import Collection, Iterable, Iterator

from msgspec import to_builtins

from hkos.abi.policy import AgentRule, Limits, Policy, ToolRule, Unit, covers
from hkos.abi.runs import Confinement
from hkos.abi.syscalls import PRIORITIES, memory
from hkos_policies import amounts, hosts, lending, people, rules
from hkos_policies.problems import ConfigError, at, unknown
from hkos_policies.schema import Agent, Budgeted, Config, Domain, Mcp, Model, Tool

TRACING_KEYS = {"effect", "risk", "targets", "prose", "known", "trusted", "yaml", "confidential"}


def models(config: Config) -> dict[str, Model]:
    """With none configured, the embedded engine is the default."""
    return config.models or {"default": Model()}


Tenancy = dict[str, float]
"""The domains that may use a model, each with its weight."""


def tenancy(config: Config) -> dict[str, Tenancy]:
    return {
        model: {
            agent.domain: config.domains[agent.domain].weight
            for agent in config.agents.values()
            if agent.models is None or any(covers(pattern, model) for pattern in agent.models)
        }
        for model in models(config)
    }


def server_of(config: Config, tool: str) -> str | None:
    """The MCP server whose tools are named like this one."""
    return max((name for name in config.mcp if tool.startswith(f"{name}_")), key=len, default=None)


def memory_tool(config: Config, tool: str) -> bool:
    """It is one once an agent asks for it by name, unless the configuration has its own."""

    def named_in(patterns: Iterable[str]) -> bool:
        return any(each.startswith("memory_") and covers(each, tool) for each in patterns)

    return (
        tool in memory.TOOLS
        and not (named_in(config.tools) or server_of(config, tool))
        and any(named_in(agent.tools) for agent in config.agents.values())
    )


def kernel_runs(config: Config, tool: str) -> bool:
    """Any other tool is one that the agent runs itself."""
    own = config.tools.get(tool)
    served = server_of(config, tool) is not None or memory_tool(config, tool)
    return served or bool(own and (own.python or own.command))


def build(config: Config) -> Policy:
    with at("[kernel]"):
        _limits({"host": config.kernel})
        with at("approval_expiry"):
            hold_ns = amounts.duration_ns(config.kernel.approval_expiry) or 0
    for name, domain in config.domains.items():
        with at(f"[domains.{name}]"):
            _check_domain(domain, config)
    for name in config.models:
        with at(f"[models.{name}]: fallback"):
            _check_fallbacks(name, config.models)
    for name, server in config.mcp.items():
        with at(f"[mcp.{name}]"):
            _hosts(server.hosts)
        if len(name) > 32:
            raise ConfigError(f"[mcp.{name}]: a server's name is up to 32 characters")
    policy = Policy({}, {}, hold_ns, lending.owners(config), *people.roles(config))
    for name, tool in config.tools.items():
        with at(f"[tools.{name}]"):
            if (tool.python or tool.command) and (name.endswith("*") or server_of(config, name)):
                raise ConfigError(
                    "a pattern, or a tool of an MCP server, takes no python or command"
                )
            _hosts(tool.hosts)
            policy.tools[name] = _tool(tool)
    for name, agent in config.agents.items():
        with at(f"[agents.{name}]"):
            policy.agents[name] = _agent(name, agent, config)
            lending.check(agent, policy.owners)
    return policy


def _limits(levels: dict[str, Budgeted]) -> dict[Unit, Limits]:
    with at("risk_budget"):
        risk = {
            name: amounts.limit(at_level.risk_budget, "risk") for name, at_level in levels.items()
        }
    with at("token_budget"):
        tokens = {
            name: amounts.limit(level.token_budget, "tokens") for name, level in levels.items()
        }
    return {"risk": risk, "tokens": tokens}


def _check_fallbacks(first: str, known: dict[str, Model]) -> None:
    chain = [first]
    while name := known[chain[-1]].fallback:
        if name not in known:
            raise unknown("model", name, known)
        if name in chain:
            raise ConfigError(f"{' falls back to '.join([*chain, name])}, which never ends")
        chain.append(name)


def _check_domain(domain: Domain, config: Config) -> None:
    _limits({"": domain})
    with at("shares"):
        for share in domain.shares:
            for pattern in share.memory:
                if not re.fullmatch(r"shared/[^*]*\*?", pattern):
                    raise ConfigError(f'{pattern!r} cannot be shared; write it as "shared/faq/*"')


def _tool(tool: Tool) -> ToolRule:
    if tool.risk is not None and tool.effect != "irreversible":
        raise ConfigError(f'only an irreversible tool has a risk, and this one is "{tool.effect}"')
    with at("risk"):
        risk = None if tool.risk is None else rules.prepare(tool.risk)
    with at("deny_if"):
        deny_if = tool.deny_if and rules.prepare(tool.deny_if)
    with at("approve_if"):
        approve_if = tool.approve_if and rules.prepare(tool.approve_if)
    irreversible = tool.effect == "irreversible"
    tracing = {key: value for key, value in to_builtins(tool).items() if key in TRACING_KEYS}
    return ToolRule(irreversible, risk, deny_if, approve_if, tool.public, tool.idempotent, tracing)


def _agent(name: str, agent: Agent, config: Config) -> AgentRule:
    if name == "shared":
        raise ConfigError("this name is kept for the memory that a domain's agents share")
    if agent.domain not in config.domains:
        raise unknown("domain", agent.domain, config.domains)
    if not re.fullmatch(r"[\w-]{1,64}", agent.domain, re.ASCII):
        raise ConfigError("domain: a name is up to 64 letters, digits, _ and -")
    own = [f"{agent.domain}/{name}/*", f"{agent.domain}/shared/*"]
    lent = [
        f"{lender}/{pattern}"
        for lender, domain in config.domains.items()
        for share in domain.shares
        for pattern in share.memory
        if share.to == agent.domain
    ]
    with at("time_budget"):
        time_ns = amounts.duration_ns(agent.time_budget)
    with at("approval_wait"):
        amounts.duration_ns(agent.approval_wait)
    domain = config.domains[agent.domain]
    tools = [*config.tools, *(f"{server}_*" for server in config.mcp), *memory.TOOLS]
    return AgentRule(
        domain=agent.domain,
        grants={
            "call": _names("tool", agent.tools, tools),
            "infer": _names(
                "model", ["*"] if agent.models is None else agent.models, models(config)
            ),
            "read": own + lent,
            "write": own,
            "connect": _hosts(agent.hosts),
        },
        limits=_limits(
            {"host": config.kernel, f"domain {agent.domain}": domain, f"agent {name}": agent}
        ),
        priority=PRIORITIES.index(agent.priority),
        context_tokens=agent.context_budget,
        time_ns=time_ns,
        observe=agent.observe,
        confinement=to_builtins(_confinement(agent, domain, config)),
    )


def _confinement(agent: Agent, domain: Domain, config: Config) -> Confinement:
    with at("cpu_budget"):
        cpu_ns = amounts.duration_ns(agent.cpu_budget)
    return Confinement(
        read=agent.read,
        write=agent.write,
        env=agent.env,
        run_as=domain.run_as,
        memory_bytes=agent.memory_mb << 20,
        max_processes=agent.max_processes,
        cpus=agent.cpus,
        cpu_ns=cpu_ns,
        apply_on_success=agent.apply_on_success,
        tool_code=sorted(set(_tool_code(config))) if agent.apply_on_success else [],
    )


def _tool_code(config: Config) -> Iterator[str]:
    """Errs wide: any word of a command may name a script."""
    for tool in config.tools.values():
        if tool.python:
            module = re.split("[.:]", tool.python)[0]
            yield from (module, f"{module}.py")
    entries: list[Tool | Mcp] = [*config.tools.values(), *config.mcp.values()]
    for entry in entries:
        yield from entry.read
    for command in (*(entry.command for entry in entries), *config.audit.witness_commands):
        # Whoever runs the agent is told these, and an option or an address may hold a secret.
        yield from (word for word in command if not re.search(r"^-|[=:\n]", word))
        if command[:1] == ["npx"]:
            yield "node_modules"


def _hosts(entries: list[str]) -> list[str]:
    with at("hosts"):
        return [str(hosts.parse(entry)) for entry in entries]


def _names(kind: str, patterns: list[str], known: Collection[str]) -> list[str]:
    for pattern in patterns:
        if "*" in pattern[:-1]:
            raise ConfigError(f"{pattern!r}: a * may only end a {kind} name")
        if not pattern.endswith("*") and not any(covers(name, pattern) for name in known):
            raise unknown(kind, pattern, known)
    return patterns


def warnings(config: Config) -> list[str]:
    """What is valid, but unlikely to be meant."""
    rules = build(config)
    effects = {name: tool for name, tool in rules.tools.items() if tool.irreversible}
    found = [
        f"[tools.{name}] is irreversible and has no risk, so every call to it needs approval"
        for name, tool in effects.items()
        if tool.risk is None
    ]
    found += [
        f'"{name}_*" also covers the tools of [mcp.{other}], in every grant and rule'
        for name in config.mcp
        for other in config.mcp
        if other.startswith(f"{name}_")
    ]
    found += [
        f"[domains.{name}] shares with {share.to!r}, which is no domain"
        for name, domain in config.domains.items()
        for share in domain.shares
        if share.to not in config.domains
    ]
    found += people.warnings(config)
    for name, agent in rules.agents.items():
        if agent.observe:
            found.append(f"[agents.{name}] is in OBSERVE MODE: no rule or hold stops its calls")
        unbounded = all(limit.amount is None for limit in agent.limits["risk"].values())
        if unbounded and any(
            covers(held, tool) for held in agent.grants["call"] for tool in effects
        ):
            found.append(f"[agents.{name}] has irreversible tools, and no risk_budget at any level")
    return found
