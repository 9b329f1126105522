"""`hkos policy explain`."""

import os
import time
from argparse import Namespace

from msgspec.structs import replace

from hkos.abi import arguments, core
from hkos.abi.errors import Invalid
from hkos.abi.policy import closest
from hkos.cli.approvals import origin_fields
from hkos.cli.configuration import current
from hkos.cli.output import json_text, print_fields, print_json
from hkos.cli.rules import rule_fields
from hkos.home import Home
from hkos.operator import inside
from hkos.reader.client import ask_one
from hkos.reader.queries.operating import Explain
from hkos_fastpath.provenance import known
from hkos_fastpath.provenance.targets import targets
from hkos_fastpath.tools.mcp.names import read_by
from hkos_policies import policy
from hkos_policies.problems import ConfigError, unknown
from hkos_policies.schema import Config
from hkos_userland.forensics import trial
from hkos_userland.forensics.explanation import Explanation, Target
from hkos_userland.forensics.reader import has_log, reading
from hkos_userland.forensics.state import State
from hkos_userland.forensics.steps import steps


def explain(options: Namespace) -> None:
    found = _supposed(options) if options.tool else _recorded(options.subject)
    if options.json:
        print_json(found)
    else:
        print_fields(f"{found.verdict.upper()}: {found.reason}", _fields(found))


def _supposed(options: Namespace) -> Explanation:
    home = inside(Home.find(), "try a call on its policy; you may explain a record of your own")
    (config, _), now_ns = current(options.config), time.time_ns()
    agent, tool, rules = options.subject, options.tool, policy.build(config)
    if agent not in config.agents:
        raise unknown("agent", agent, config.agents)
    try:
        args = arguments.parse(text := arguments.canonical(os.fsencode(options.args)))
    except Invalid as error:
        raise ConfigError(f"{error}; write them as '{{\"amount\": 5}}'") from None
    state, mark, notes = State(()), trial.TRIAL, _caveats(config, tool)
    if has_log(home):
        with reading(home) as reader:
            state = reader.state()
            mark = trial.fingerprint(state, reader, agent, tool, text, now_ns)
            if state.admission.policy != rules:
                notes.append("this file is not the policy in force; hkos reload makes it so")
    task = trial.new_task(state, rules, agent, now_ns)
    facts, rule = steps(state, task, tool, args, now_ns), closest(config.tools, tool)
    verdict, untraced, aimed = trial.right(task, tool, now_ns), None, []
    built_in = read_by(config, tool) or policy.memory_tool(config, tool)
    if built_in and tool not in config.tools:  # The gate asks the core nothing.
        facts = replace(facts, table=None, irreversible=False, rules=[], risk=None, price=None)
    elif facts.right:
        patterns = rule.known if rule else []
        for path, value in targets(rule, args):
            aimed.append(Target(path, value, any(known.matches(p, str(value)) for p in patterns)))
        call = core.Reserve(trial.TRIAL, task.id, tool, text)
        verdict = trial.admit(state, task, call, args, mark, now_ns)
        if verdict.verdict == "allowed" and not all(target.known for target in aimed):
            call = replace(call, case=core.Case(untraced=True))
            untraced = trial.admit(state, task, call, args, mark, now_ns)
    elif config.agents[agent].observe and not policy.kernel_runs(config, tool):
        verdict = trial.Verdict("allowed", "only by OBSERVE MODE: the agent has no right to it")
    told = verdict.verdict, verdict.reason, agent, tool, args, facts
    return Explanation(*told, aimed, untraced, notes=notes)


def _caveats(config: Config, tool: str) -> list[str]:
    """What only a running task or server could say."""
    rule, server = closest(config.tools, tool), policy.server_of(config, tool)
    if rule and rule.public:
        return ["the tool is public, so a task that has seen confidential content is refused"]
    if server and not rule and config.mcp[server].trust_annotations:
        return [f"it is allowed as a read if [mcp.{server}] annotates it as read-only"]
    return []


def _recorded(name: str) -> Explanation:
    if found := ask_one(Home.find(), Explain(name)):
        return found
    raise ConfigError(
        f"{name} is no record of a verdict on a tool; give its number or call id from"
        " hkos audit log, or else an AGENT and a TOOL"
    )


def _fields(found: Explanation) -> list[tuple[str, str]]:
    facts = found.steps
    fields = [
        ("call", f"{json_text(found.tool)} {json_text(found.args)}, by {found.agent}"),
        ("right", f'granted by "{facts.right}"' if facts.right else "NOT GRANTED"),
        *rule_fields(facts),
    ]
    for target in found.targets:
        needs = "is known to the policy" if target.known else "needs a trusted origin"
        fields.append(("target", f"{target.argument} = {json_text(target.value)} {needs}"))
    if other := found.if_untraced:
        fields.append(("untraced", f"{other.verdict.upper()}: {other.reason}"))
    fields += [line for origin in found.origins for line in origin_fields(origin)]
    return fields + [("note", note) for note in found.notes]
