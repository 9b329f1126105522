import http.client
import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest
import uvloop

from hkos.abi.chat import ToolCall
from hkos_bench.load import Target, drive
from tests.e2e.doors import API_ERRORS, APIS, STATUS_ERRORS, Doors, doors
from tests.kernel import eventually
from tests.modelserver import Answer

AGENTS = """
[agents.one]
[agents.two]
[agents.poor]
token_budget = 1000
context_budget = 200
[agents.mute]
models = []
"""
HELLO = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}


def connect(client):
    return closing(http.client.HTTPConnection(urlsplit(client.url).netloc, timeout=30))


def post(connection, client, body, path="/v1/chat/completions", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", path, body, {"authorization": f"Bearer {client.key}"} | headers)


def call(client, body, path="/v1/chat/completions", **headers):
    with connect(client) as connection:
        post(connection, client, body, path, **headers)
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize("backend", APIS)
def test_every_door_reaches_every_backend_with_the_kernels_key(boot, model, backend):
    keys = f'api = "{backend}"\nmodel = "real"\nkey_env = "PROVIDER"'
    kernel = boot(AGENTS, model_keys=keys, env={"PROVIDER": "sk-provider"})
    client = doors(kernel, "poor")
    model.answer = lambda body: Answer("one two", usage=(20, 2))
    for api, stream in itertools.product(APIS, (False, True)):
        assert client.ask(api, stream=stream).text == "one two"
    assert {request["model"] for request in model.requests} == {"real"}
    assert all("sk-provider" in str(sent) and client.key not in str(sent) for sent in model.headers)
    assert client.anthropic.messages.count_tokens(**HELLO).input_tokens > 0
    kernel.down()
    assert kernel.budget("agent poor", "tokens")["spent"] == 6 * 22
    assert kernel.json("audit", "verify", "--payloads")["ok"]


def test_a_vendors_field_is_forwarded_or_refused_by_name(boot, model):
    client, body = doors(boot(AGENTS), "one"), HELLO | {"enable_thinking": False}
    raw = (
        b'{ "choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}], "timings": 1.50 }'
    )
    model.answer = lambda body: Answer(raw=[raw])
    assert call(client, body) == (200, raw)
    assert model.requests == [body]
    with pytest.raises(STATUS_ERRORS, match="enable_thinking"):
        client.ask("messages", extra_body={"enable_thinking": False})


def test_embeddings_and_models(boot, model):
    kernel = boot(AGENTS)
    client = doors(kernel, "poor")
    assert client.openai.embeddings.create(model="e", input="word " * 150).data[0].embedding == [
        1,
        2,
    ]
    with pytest.raises(STATUS_ERRORS, match="tokens is refused"):
        client.openai.embeddings.create(model="e", input="word " * 1500)
    for listing in (client.openai.models, client.anthropic.models):
        assert [entry.id for entry in listing.list()] == ["default"]
        assert listing.retrieve("anything").id == "anything"
    assert list(doors(kernel, "mute").openai.models.list()) == []
    kernel.down()
    assert kernel.budget("agent poor", "tokens")["spent"] == 7


def test_a_refusal_has_its_apis_shape_and_is_not_retried(boot, model):
    kernel = boot(AGENTS)
    poor, mute, revoked = (doors(kernel, agent) for agent in ("poor", "mute", "one"))
    revoked.ask("chat")
    kernel.cli("key", "revoke", revoked.key)
    for api, stream in itertools.product(APIS, (False, True)):
        for client, options, status, says in (
            (revoked, {}, 401, "unknown or revoked"),
            (mute, {}, 403, "no right to infer"),
            (poor, {"max_tokens": 5000}, 402, "agent poor has 1000 of 1000 tokens left"),
            (poor, {"text": "word " * 500}, 402, "context budget"),
        ):
            with pytest.raises(STATUS_ERRORS) as refusal:
                client.ask(api, stream=stream, **options)
            body = refusal.value.response.json()
            assert (refusal.value.status_code, body.get("type") == "error") == (
                status,
                api == "messages",
            )
            assert says in body["error"]["message"]
    assert len(model.requests) == 1
    refusals = kernel.records("Refused")
    assert len(refusals) == 6 * 4
    assert refusals[0]["event"]["target"] in revoked.key
    assert revoked.key not in json.dumps(kernel.records())


def test_concurrent_calls_cannot_overshoot_a_token_budget(boot, model, mode):
    kernel = boot(AGENTS, mode)
    client = doors(kernel, "poor")
    model.answer = lambda body: Answer(usage=(10, 290))
    with ThreadPoolExecutor(30) as pool:
        answers = pool.map(lambda n: call(client, HELLO | {"max_tokens": 290}), range(30))
        assert sorted(status for status, _ in answers) == [200] * 3 + [402] * 27
    model.answer = lambda body: Answer()
    assert call(client, HELLO | {"n": 2})[0] == 200
    assert 30 < model.requests[-1]["max_tokens"] < 50


def test_a_backends_errors_keep_their_meaning_and_never_its_key(boot, model):
    kernel = boot(AGENTS, model_keys='key_env = "PROVIDER"', env={"PROVIDER": "sk-provider"})
    client = doors(kernel, "poor", max_retries=0)
    for api, (theirs, ours) in itertools.product(
        APIS, [(400, {400}), (429, {429}), (401, {502, 503})]
    ):
        model.answer = lambda body, s=theirs: Answer(
            "bad sk-provider", status=s, headers={"retry-after": "7"}
        )
        with pytest.raises(STATUS_ERRORS, match=r"bad \[key\]") as failure:
            client.ask(api, stream=True)
        assert failure.value.status_code in ours
    assert len(model.requests) == 9
    assert "sk-provider" not in json.dumps(kernel.records())
    kernel.down()
    assert kernel.budget("agent poor", "tokens")["spent"] == 0


@pytest.mark.parametrize("backend", APIS)
def test_a_backend_that_dies_mid_stream_gives_an_error_event(boot, model, backend):
    kernel = boot(AGENTS, model_keys=f'api = "{backend}"')
    client = doors(kernel, "one")
    model.answer = lambda body: Answer("one two three", die_after=2)
    for api, path, marker in zip(
        APIS,
        ("chat/completions", "responses", "messages"),
        (b'data: {"error"', b"event: response.failed", b"event: error"),
        strict=True,
    ):
        body = {"model": "m", "input": "hi"} if api == "responses" else HELLO | {"max_tokens": 9}
        status, events = call(client, body | {"stream": True}, f"/v1/{path}")
        assert (status, b"two" in events, marker in events) == (200, True, True), events
        with pytest.raises((*API_ERRORS, RuntimeError)):
            client.ask(api, stream=True)
    assert {record["event"]["stop"] for record in kernel.records("Inferred")} == {"cut"}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_client_that_leaves_is_never_dispatched_or_is_cancelled_upstream(boot, model, mode, path):
    kernel = boot(AGENTS, mode, "max_concurrent = 1")
    client, body = doors(kernel, "one"), HELLO | {"max_tokens": 9}
    model.answer = lambda body: Answer(wait=threading.Event())
    with connect(client) as running:
        post(running, client, body, path)
        eventually(lambda: model.requests)
        with connect(client) as queued:
            post(queued, client, body, path, **{"x-hkos-task": "queued"})
            eventually(lambda: len({r["task"] for r in kernel.records("Leased")}) == 2)
        model.answer = lambda body: Answer()
        kernel.cli("status")
    assert model.abandoned.wait(10)
    assert call(client, body, path)[0] == 200
    assert len(model.requests) == 2


def test_a_client_that_reads_slowly_slows_its_backend_and_nobody_else(boot, model):
    kernel = boot(AGENTS)
    client = doors(kernel, "one")
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "%b"}}]}\n\n' % (b"x" * 60_000)
    model.answer = lambda body: Answer(raw=[event] * 1000) if body.get("stream") else Answer()
    fast_path = psutil.Process(kernel.pids()["fastpath"])
    with connect(client) as slow:
        post(slow, client, HELLO | {"stream": True})
        assert slow.getresponse().status == 200
        before = fast_path.memory_info().rss
        for _ in range(100):
            assert client.ask("chat").text == "ok"
        assert fast_path.memory_info().rss - before < 40 << 20
    assert model.abandoned.wait(10)


@pytest.mark.parametrize("backend", ["chat", "responses"])
def test_previous_response_id_is_kept_for_its_own_agent_alone(boot, model, backend):
    kernel = boot(AGENTS, model_keys=f'api = "{backend}"')
    client = doors(kernel, "one")
    model.answer = lambda body: Answer("Noted.", calls=[ToolCall("c", "forbidden_tool", "{}")])
    client.ask("responses", "My name is Ada.", stream=True)
    model.answer = lambda body: Answer()
    for turn in ("Second turn.", "Third turn."):
        client.ask("responses", turn, previous_response_id=client.response_id)
    last = json.dumps(model.requests[-1])
    assert last.index("Ada") < last.index("Noted.") < last.index("Second") < last.index("Third")
    assert "function" not in last
    with pytest.raises(STATUS_ERRORS, match="names no response"):
        doors(kernel, "two").ask("responses", previous_response_id=client.response_id)
    assert len({record["task"] for record in kernel.records("Inferred")}) == 1


@pytest.mark.parametrize("api", APIS)
def test_a_conversation_is_a_task_unless_a_header_names_one(boot, api):
    kernel = boot(AGENTS)
    client = doors(kernel, "one")
    histories = {name: [] for name in ("first", "second")}
    for turn, (name, history) in itertools.product(range(3), histories.items()):
        history.append({"role": "user", "content": f"{name} {turn}"})
        history.append({"role": "assistant", "content": client.ask(api, history).text})
    for text in ("one thing", "another"):
        client.ask(api, text, extra_headers={"x-hkos-task": "ticket-7"})
    records = kernel.records("Inferred")
    first, second, named = (records[n]["task"] for n in (0, 1, 6))
    assert [record["task"] for record in records] == [first, second] * 3 + [named] * 2
    assert len({first, second, named} & {row["id"] for row in kernel.json("ps")}) == 3
    slots = [record["sealed"]["prompt"][0].split(":")[0] for record in records]
    assert slots[0] == slots[2] == slots[4] != slots[1]

    kernel.cli("revoke", first)
    with pytest.raises(STATUS_ERRORS, match="revoked"):
        client.ask(api, [*histories["first"], {"role": "user", "content": "more"}])


def test_a_bad_request_gets_a_quick_clear_error(boot, model):
    kernel = boot(AGENTS)
    client = doors(kernel, "one")
    for path in (
        "chat/completions",
        "responses",
        "messages",
        "embeddings",
        "messages/count_tokens",
    ):
        deep = b'{"model":"m","max_tokens":1,"input":%b,"messages":%b}' % (
            (b"[" * 10**5 + b"]" * 10**5,) * 2
        )
        for body in (
            b"",
            b"{",
            b"[]",
            b"{}",
            b'{"model":"\xff"}',
            b'{"model":1,"messages":2}',
            deep,
        ):
            status, answer = call(client, body, f"/v1/{path}")
            assert (status, bool(json.loads(answer)["error"]["message"])) == (400, True), (
                path,
                body[:40],
            )
    assert call(client, b"", **{"content-length": str(33 << 20)})[0] == 413
    assert call(client, HELLO, **{"content-encoding": "gzip"})[0] == 415
    assert call(client, HELLO, "/chat/completions")[0] == 404
    assert call(Doors(client.url, "guess"), HELLO)[0] == 401
    address = urlsplit(client.url)
    with socket.create_connection((address.hostname, address.port)) as endless:
        endless.sendall(b"POST /v1/messages HTTP/1.1\r\nx: " + b"y" * 70_000)
        assert b"past the limit" in endless.recv(1000)
    assert model.requests == []
    assert client.ask("chat").text == "ok"


def test_500_concurrent_streams_all_finish(boot, model):
    client, all_in = doors(boot(AGENTS), "one"), threading.Event()

    def answer(body):
        if len(model.requests) == 500:
            all_in.set()
        return Answer(wait=all_in)

    model.answer = answer
    target = Target(urlsplit(client.url).port, {"x-api-key": client.key})
    tally = uvloop.run(drive(target, connections=500, seconds=0, size_bytes=300, stream=True))
    assert (len(tally.latencies_s), tally.failures) == (500, 0)


def test_no_spelling_of_a_request_dodges_the_token_budget(boot, model):
    client, text = doors(boot(AGENTS), "poor"), "word " * 50_000
    disguised = {"type": "file", "role": "user", "content": text}
    for path, body, status in (
        ("chat/completions", {"model": "m", "messages": [disguised]}, 402),
        ("embeddings", {"model": "m", "messages": [{"role": "user", "content": text}]}, 402),
        ("chat/completions", HELLO | {"max_tokens": 1, "n_predict": 100_000}, 400),
        ("chat/completions", HELLO | {"padding": [0] * 1_000_001}, 413),
    ):
        assert call(client, body, f"/v1/{path}")[0] == status
    assert model.requests == []


def test_a_backend_that_answers_oddly_is_charged_for_and_gives_nothing_away(boot, model):
    keys = 'key_env = "PROVIDER"\ntimeout_s = 0.3'
    kernel = boot(AGENTS, model_keys=keys, env={"PROVIDER": "sk-provider"})
    client = doors(kernel, "one")
    for answer, body, status in (
        (Answer(usage=(2**64, 2**64)), HELLO, 200),
        (Answer(raw=[b'{"error": {"message": "bad sk-provider"}}']), HELLO, 503),
        (Answer(plain=True), HELLO | {"stream": True}, 503),
        (Answer(wait=threading.Event()), HELLO, 503),
    ):
        model.answer = lambda body, answer=answer: answer
        got, said = call(client, body)
        assert (got, b"sk-provider" in said) == (status, False)
    charged = [record["event"] for record in kernel.records("Inferred")]
    assert [0 < work["prompt_tokens"] < 100 and work["estimated"] for work in charged] == [True] * 4
    assert charged[-1]["completion_tokens"] >= 30
