"""A planner: split a goal into steps, fork a narrower worker for each, and gather their answers."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import hkos
from hkos_userland.agents.react import react

SPLIT = (
    "Split the user's goal into at most {most} steps that can be done independently. Give each"
    " step its own goal and only the tools that it needs. The tools are:\n{tools}"
)
GATHER = "Answer the user's goal briefly, from what the workers report."


@dataclass(frozen=True)
class Report:
    goal: str
    tools: list[str]
    answer: str


@dataclass(frozen=True)
class Result:
    answer: str
    reports: list[Report]


async def plan(
    task: hkos.AsyncTask,
    goal: str,
    *,
    max_workers: int = 4,
    worker_risk_budget: float | None = None,
    max_tokens: int | None = None,
) -> Result:
    """Each worker holds only its step's tools, and all spend from the planner's own budgets."""
    tools = {
        tool["function"]["name"]: tool["function"].get("description", "")
        for tool in await task.tools()
    }
    listing = "\n".join(f"- {name}: {description}" for name, description in tools.items())
    split = SPLIT.format(most=max_workers, tools=listing or "none")
    steps = await task.llm_infer(_ask(split, goal), schema=_schema(list(tools), max_workers))

    async def work(goal: str, tools: list[str]) -> Report:
        try:
            async with task.fork(goal=goal, tools=tools, risk_budget=worker_risk_budget) as worker:
                return Report(
                    goal, tools, (await react(worker, goal, max_tokens=max_tokens)).answer
                )
        except hkos.KernelError as error:
            return Report(goal, tools, f"This step failed: {error}")

    reports = await asyncio.gather(*(work(*step) for step in _steps(steps, max_workers)))
    told = json.dumps([{"step": r.goal, "report": r.answer} for r in reports], ensure_ascii=False)
    reply = await task.llm_infer(_ask(GATHER, f"{goal}\n\nReports: {told}"), max_tokens=max_tokens)
    return Result(reply.text, reports)


def _ask(system: str, user: str) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _schema(tools: list[str], most: int) -> dict[str, Any]:
    def closed(**properties: object) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    names = {"type": "string", "enum": tools} if tools else {"type": "string"}
    step = closed(
        goal={"type": "string", "maxLength": 300},
        tools={"type": "array", "items": names, "maxItems": len(tools)},
    )
    return closed(steps={"type": "array", "items": step, "minItems": 1, "maxItems": most})


def _steps(reply: hkos.Reply, most: int) -> list[tuple[str, list[str]]]:
    try:
        return [(str(s["goal"]), sorted(set(s["tools"]))) for s in reply.json()["steps"][:most]]
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"the model wrote no usable plan: {reply.text[:200]!r}") from None
