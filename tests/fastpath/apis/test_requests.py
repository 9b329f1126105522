import json
from typing import Any

import pytest
from anthropic.types import ErrorResponse
from openai.types import ErrorObject

from hkos.abi.errors import Invalid
from hkos_fastpath.apis import APIS
from hkos_fastpath.apis.wording import complaint
from hkos_fastpath.inference.backend import MEDIA_TOKENS, estimate_prompt
from tests.fastpath.apis.clients import HELLO, Json, encode, request

each_api = pytest.mark.parametrize("api", APIS)
LIMIT = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
URL = "data:image/png;base64," + "A" * 300_000


def user(*parts: Json) -> list[Json]:
    return [{"role": "user", "content": list(parts)}]


@each_api
@pytest.mark.parametrize(("given", "sent"), [(None, 9), (4, 4)])
def test_forwarding_changes_only_the_model_and_a_missing_limit(
    api: str, given: int | None, sent: int
) -> None:
    history = [{"role": "user", "content": "é hkos~", "vendor": [1.5]}]
    fields = {"enable_thinking": False, "x": {"y": [None, 2**70]}, "tools": [{"name": "f", "z": 1}]}
    asked = request(api, history, **fields, **{LIMIT[api]: given})
    assert json.loads(APIS[api].forward(asked, "other", 9)) == fields | {
        "model": "other",
        LIMIT[api]: sent,
        "input" if api == "responses" else "messages": history,
    }


def test_a_chat_stream_asks_for_usage_and_either_limit_counts() -> None:
    asked = request("chat", stream=True, stream_options={"x": 1}, max_completion_tokens=7, n=3)
    sent = json.loads(APIS["chat"].forward(asked, "m", 9))
    assert (sent["stream_options"], "max_tokens" in sent) == (
        {"x": 1, "include_usage": True},
        False,
    )
    assert (asked.max_tokens, asked.choices) == (7, 3)
    assert request("chat", max_tokens=8, max_completion_tokens=7).max_tokens == 8


def test_a_string_input_stays_one_until_history_is_put_before_it() -> None:
    asked, api = request("responses", "hello"), APIS["responses"]
    assert json.loads(api.forward(asked, "m", None)) == {"model": "m", "input": "hello"}
    asked.history[:0] = [encode(HELLO[0])]
    assert json.loads(api.forward(asked, "m", None))["input"] == HELLO * 2


@each_api
@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"model":"m"}', b'{"model":"\xff"}', b'{"a":' + b"[" * 10**6],
    ids=range(5),
)
def test_a_body_that_is_no_request_is_invalid(api: str, body: bytes) -> None:
    with pytest.raises(Invalid):
        APIS[api].parse(body)


@each_api
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model", 1),
        ("stream", "yes"),
        ("tools", {}),
        ("tools", [1]),
        ("limit", -1),
        ("limit", True),
        ("limit", 10**30),
    ],
)
def test_a_wrong_type_is_named(api: str, field: str, value: object) -> None:
    field = LIMIT[api] if field == "limit" else field
    with pytest.raises(Invalid, match=field):
        request(api, **{field: value})


@each_api
def test_what_is_translated_has_a_limit_on_nesting(api: str) -> None:
    asked = request(api, metadata=json.loads("[" * 65 + "]" * 65))
    with pytest.raises(Invalid, match="64 levels"):
        APIS[api].to_prompt(asked)


@pytest.mark.parametrize(
    ("api", "fields", "name"),
    [
        ("chat", {"n": 0}, "`n`"),
        ("chat", {"stream_options": 1}, "stream_options"),
        ("chat", {"messages": user({"type": "file", "file": {"file_id": "f"}})}, "file_id"),
        ("responses", {"previous_response_id": 1}, "previous_response_id"),
        ("responses", {"conversation": "c"}, "conversation"),
        ("responses", {"background": True}, "background"),
        ("responses", {"prompt": {"id": "p"}}, "prompt"),
        ("responses", {"input": [{"type": "item_reference", "id": "i"}]}, "item_reference"),
        ("responses", {"input": [{"id": "i"}]}, "item_reference"),
        ("responses", {"input": user({"type": "input_file", "file_id": "f"})}, "file_id"),
        ("messages", {"container": "c"}, "container"),
        ("messages", {"thread": {"type": "create"}}, "thread"),
        ("messages", {"fallbacks": [{"model": "x"}]}, "fallbacks"),
        ("messages", {"messages": user({"type": "image", "source": {"file_id": "f"}})}, "file_id"),
    ],
)
def test_parsing_refuses_by_name(api: str, fields: Json, name: str) -> None:
    with pytest.raises(Invalid, match=name):
        request(api, **fields)


def tools(kinds: str) -> Json:
    return {"tools": [{"type": kind} for kind in kinds.split()]}


ADDITION = {"type": "tool_addition", "tool": {"definition": {"type": "web_fetch_20250910"}}}


@pytest.mark.parametrize(
    ("api", "fields", "kinds"),
    [
        ("chat", tools("function custom"), ""),
        ("chat", tools("novel") | {"web_search_options": {}}, "novel web_search"),
        (
            "responses",
            tools("function custom shell local_shell apply_patch computer_use_preview"),
            "",
        ),
        ("responses", tools("web_search_preview_2025_03_11 mcp novel"), "mcp novel web_search"),
        (
            "responses",
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "shell",
        ),
        ("responses", {"tools": [{"type": "tool_search", "execution": "client"}]}, ""),
        ("responses", {"tools": [{"type": "namespace"} | tools("tool_search")]}, "tool_search"),
        ("responses", {"input": [{"type": "additional_tools"} | tools("mcp")]}, "mcp"),
        ("messages", tools("custom bash_20250124 text_editor_20250728"), ""),
        ("messages", tools("web_search_20250305 novel mcp_toolset"), "mcp novel web_search"),
        ("messages", {"mcp_servers": [{}]}, "mcp"),
        ("messages", {"messages": user(ADDITION)}, "web_fetch"),
    ],
)
def test_tools_that_the_provider_runs_are_listed(api: str, fields: Json, kinds: str) -> None:
    assert request(api, **fields).provider_tools == kinds.split()


@pytest.mark.parametrize(
    ("api", "image"),
    [
        ("chat", {"type": "image_url", "image_url": {"url": URL}}),
        ("responses", {"type": "input_image", "image_url": URL}),
        ("messages", {"type": "image", "source": {"type": "url", "url": URL}}),
    ],
    ids=APIS,
)
def test_an_image_counts_as_a_flat_amount(api: str, image: Json) -> None:
    asked = request(api, user(image))
    for tokens in (asked.prompt_tokens, estimate_prompt(APIS[api].to_prompt(asked))):
        assert MEDIA_TOKENS < tokens < MEDIA_TOKENS + 50
    assert request(api, [{"role": "user", "content": URL}]).prompt_tokens > 100_000


@each_api
def test_a_conversation_resumes_at_the_models_latest_turn(api: str) -> None:
    turn: list[Json] = [{"role": "assistant", "content": "a"}]
    if api == "responses":
        turn = [{"type": "reasoning"}, *turn, {"type": "function_call"}]
    assert APIS[api].resumes_at(request(api, HELLO * 2)) == 0
    assert APIS[api].resumes_at(request(api, (HELLO + turn) * 2 + HELLO)) == len(turn) + 2


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (
            HELLO[0],
            user({"type": "text", "text": "hello", "cache_control": {"type": "ephemeral"}})[0],
        ),
        (
            {
                "type": "function_call",
                "id": "i",
                "name": "f",
                "arguments": '{"b": 1, "a": "hello"}',
            },
            {"type": "function_call", "name": "f", "arguments": '{"a":"hello","b":1}'},
        ),
    ],
)
def test_a_gist_survives_being_sent_again(first: Any, again: Any) -> None:
    gist = APIS["responses"].gist
    assert "hello" in gist(encode(first)) == gist(encode(again))


def test_only_the_backends_key_and_the_apis_own_headers_go_on() -> None:
    caller = {"authorization": "Bearer mine", "x-api-key": "mine", "anthropic-beta": "b"}
    assert APIS["chat"].headers(None, caller) == {"content-type": "application/json"}
    assert APIS["responses"].headers("k", caller)["authorization"] == "Bearer k"
    assert APIS["messages"].headers("k", caller) == {
        "content-type": "application/json",
        "anthropic-version": "2023-06-01",
        "x-api-key": "k",
        "anthropic-beta": "b",
    }


@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, 413, 429, 503])
def test_errors_have_each_apis_form(status: int) -> None:
    chat, messages = (APIS[api].error(status, "Denied", "why") for api in ("chat", "messages"))
    assert ErrorObject.model_validate(json.loads(chat)["error"], strict=True).code == "Denied"
    assert ErrorResponse.model_validate_json(messages, strict=True).error.message == "why"
    assert complaint(chat) == complaint(messages) == complaint(b" why\n") == "why"
