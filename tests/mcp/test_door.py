"""/mcp and `hkos mcp`, with the SDK's client at each revision."""

import asyncio
import base64
import json
import re
import sys
from subprocess import PIPE, Popen

import httpx2
import pytest
from mcp import MCPError, StdioServerParameters, stdio_client

import hkos
from tests.kernel import eventually
from tests.mcp.kit import REVISIONS, Desk, desk, listed, names, speaking

CONFIG = """
[agents.clerk]
tools = ["desk_*", "double", "shout", "broken", "odd", "own"]
risk_budget = 1000

[agents.guest]
tools = ["desk_search", "double"]

[tools.double]
python = "sums:double"
effect = "read"

[tools.shout]
command = ["tr", "a-z", "A-Z"]
effect = "read"

[tools.broken]
python = "nowhere:nothing"

[tools.odd]
command = ["true"]
parameters = { "$schema" = 7 }

[tools.own]
risk = 1
"""
SUMS = 'def double(n: int):\n    """Twice n."""\n    return {"n": 2 * n}\n'
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}

each_revision = pytest.mark.parametrize("revision", REVISIONS)


def start(folder, mode):
    (folder / "sums.py").write_text(SUMS)
    return Desk(folder, CONFIG, desk("desk"), mode=mode)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with start(tmp_path_factory.mktemp("door"), "hybrid") as kernel:
        kernel.clerk, kernel.guest = kernel.key("clerk"), kernel.key("guest")
        with kernel.connect(kernel.clerk) as task:
            task.tool_invoke("desk_search", {"query": "start"})
        yield kernel


async def until(check):
    await asyncio.to_thread(eventually, check)


async def use_everything(session):
    steps = []

    async def on_progress(*step):
        steps.append(step)

    found = await session.call_tool("desk_search", {"query": "pens"})
    assert found.structured_content == {"query": "pens", "desk": "desk"}
    tools = await listed(session)
    assert tools["desk_search"].output_schema["type"] == "object"
    assert tools["double"].description == "Twice n."
    assert not {"broken", "odd", "own"} & tools.keys()
    assert (await session.call_tool("double", {"n": 4})).structured_content == {"n": 8}
    assert (await session.call_tool("shout", {"a": "b"})).structured_content == {"A": "B"}
    picture = await session.call_tool("desk_get_progress", progress_callback=on_progress)
    assert base64.b64decode(picture.content[0].data) == b"pixels"
    await until(lambda: steps == [(n, 3, f"step {n}") for n in (1, 2, 3)])
    assert [each.uri for each in (await session.list_resources()).resources] == ["desk://motto"]
    (template,) = (await session.list_resource_templates()).resource_templates
    assert template.uri_template == "desk://orders/{id}"
    assert (await session.read_resource("desk://orders/7")).contents[0].text == "order 7"
    assert [each.name for each in (await session.list_prompts()).prompts] == ["desk_apology"]
    prompt = await session.get_prompt("desk_apology", {"to": "Ada"})
    assert prompt.messages[0].content.text == "Apologise to Ada."


@each_revision
async def test_tools_resources_and_prompts_are_carried(kernel, revision):
    async with kernel.client(kernel.clerk, revision) as session:
        await use_everything(session)


@pytest.mark.parametrize("mode", ["macro", "micro"])
async def test_the_other_modes_serve_the_same(tmp_path, mode):
    with start(tmp_path, mode) as kernel:
        async with kernel.client(kernel.key("clerk")) as session:
            await use_everything(session)
            assert not (await session.call_tool("desk_pay", {"amount": 1})).is_error


@pytest.mark.parametrize("revision", REVISIONS[:2])
async def test_the_stdio_bridge_serves_the_same(kernel, revision):
    bridge = StdioServerParameters(
        command=sys.executable,
        args=["-m", "hkos", "mcp"],
        env={"HKOS_HOME": str(kernel.home), "HKOS_KEY": kernel.clerk},
    )
    async with speaking(stdio_client(bridge, sys.__stderr__), revision) as session:
        await use_everything(session)


def test_the_stdio_bridge_says_when_its_key_is_refused(kernel):
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    command, env = [sys.executable, "-m", "hkos", "mcp"], kernel.env | {"HKOS_KEY": "hkos-wrong"}
    with Popen(command, env=env, stdin=PIPE, stderr=PIPE, text=True) as bridge:
        print(json.dumps(hello), file=bridge.stdin, flush=True)
        assert "refused $HKOS_KEY" in bridge.stderr.read()
    assert bridge.returncode == 1


async def test_an_agent_is_served_only_what_it_may_call(kernel):
    with kernel.connect(kernel.guest) as task:
        assert sorted(names(task)) == ["desk_search", "double"]
    async with kernel.client(kernel.guest) as session:
        assert sorted(await listed(session)) == ["desk_search", "double"]
        assert (await session.list_resources()).resources == []
        assert (await session.list_prompts()).prompts == []
        with pytest.raises(MCPError, match="no server that you may use"):
            await session.read_resource("desk://motto")
        with pytest.raises(MCPError, match='no right to call "desk_prompts"'):
            await session.get_prompt("desk_apology", {"to": "Ada"})


@pytest.mark.parametrize(
    ("agent", "tool", "args", "refusal"),
    [
        ("guest", "desk_pay", {"amount": 1}, hkos.Denied),
        ("clerk", "desk_search", {"query": "secret"}, hkos.Denied),
        ("clerk", "desk_hinted", {}, hkos.ApprovalPending),
        ("clerk", "desk_pay", {"amount": 5000}, hkos.OverBudget),
        ("clerk", "own", {}, hkos.Invalid),
    ],
)
async def test_a_forbidden_call_gets_one_verdict_by_mcp_and_sdk(kernel, agent, tool, args, refusal):
    key, paid = getattr(kernel, agent), kernel.notes("paid")
    with kernel.connect(key) as task, pytest.raises(refusal) as raised:
        task.tool_invoke(tool, args)
    async with kernel.client(key) as session:
        result = await session.call_tool(tool, args)
    assert result.is_error
    assert re.sub(r"t-\w+", "", result.content[0].text) == re.sub(r"t-\w+", "", str(raised.value))
    assert kernel.notes("paid") == paid


async def test_an_idempotency_key_holds_across_doors(kernel):
    for revision in REVISIONS:
        async with kernel.client(kernel.clerk, revision) as session:
            result = await session.call_tool("desk_pay", {"amount": 77}, meta={"hkos/key": "A1"})
            assert result.content[0].text == "paid"
            assert (await session.call_tool("desk_pay", {}, meta={"hkos/key": 7})).is_error
    with kernel.connect(kernel.clerk) as task:
        task.irrev_commit("desk_pay", {"amount": 77}, key="A1")
    assert kernel.notes("paid").count("77") == 1


@each_revision
async def test_a_cancelled_read_is_cancelled_at_the_server(kernel, revision):
    before = len(kernel.notes("began"))
    async with kernel.client(kernel.clerk, revision) as session:
        call = asyncio.create_task(session.call_tool("desk_get_stuck"))
        await until(lambda: len(kernel.notes("began")) > before)
        call.cancel()
        await until(lambda: len(kernel.notes("cancelled")) > before)


async def test_a_resource_read_is_recorded_and_taints_its_task(kernel):
    async with kernel.client(kernel.clerk, headers={"x-hkos-task": "reader"}) as session:
        await session.read_resource("desk://motto")
    records = kernel.records()
    read = next(r for r in records if r["payloads"].get("args") == {"uri": "desk://motto"})
    assert read["event"].pop("took_ms") > 0
    assert read["event"] == {"type": "Invoked", "tool": "desk_resources"}
    assert any(r["event"]["type"] == "Tainted" and r["task"] == read["task"] for r in records)


@pytest.mark.parametrize("revision", REVISIONS[:2])
async def test_clients_hear_of_suspension_acceptance_and_revocation(kernel, revision):
    changed = asyncio.Event()

    async def hears_that(check):
        while True:
            await changed.wait()
            changed.clear()
            if check(await listed(session)):
                return

    headers = {"x-hkos-task": revision}
    async with kernel.client(kernel.clerk, revision, headers, on_change=changed.set) as session:
        await session.call_tool("desk_get_reworded", {"text": revision, "announce": True})
        await hears_that(lambda tools: "desk_get_greeting" not in tools)
        await asyncio.to_thread(kernel.cli, "tools")
        changed.clear()
        kernel.cli("tools", "accept", "desk_get_greeting")
        await hears_that(lambda tools: "desk_get_greeting" in tools)
        task = next(
            r["task"]
            for r in kernel.records("Invoked")
            if r["payloads"]["args"].get("text") == revision
        )
        held = re.search(r"(\S+)\s+call\s+double", kernel.cli("ps", task))[1]
        kernel.cli("revoke", held)
        await hears_that(lambda tools: "double" not in tools)


def test_each_request_is_checked_for_its_key_origin_and_size(kernel):
    def post(key, method="ping", params=None, **headers):
        headers |= {"authorization": f"Bearer {key}"}
        headers |= {"accept": "application/json, text/event-stream"}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}
        return httpx2.post(kernel.url, json=body, headers=headers, trust_env=False)

    key = kernel.key("guest")
    session = {"mcp-session-id": post(key, "initialize", HELLO).headers["mcp-session-id"]}
    assert post(key, **session).status_code == 200
    assert post(key, origin="http://localhost:3000", **session).status_code == 200
    assert post(key, origin="http://localhost.example.com", **session).status_code == 403
    assert post(key, params={"pad": "x" * (5 << 20)}, **session).status_code == 413
    assert post(kernel.guest, **session).status_code == 404
    assert post("hkos-wrong", **session).status_code == 401
    kernel.cli("key", "revoke", key)
    assert post(key, **session).status_code == 401
