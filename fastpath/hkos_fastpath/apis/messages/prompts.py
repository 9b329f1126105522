"""Messages requests, to and from the internal form."""

import re
from collections.abc import Iterator

from msgspec import json

from hkos.abi.chat import Message, Prompt, ToolCall
from hkos_fastpath.apis import requests, seals, turns
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Fields, Json, as_object, dumps, present, untranslatable
from hkos_fastpath.apis.messages import events

DEFAULT_MAX_TOKENS = 4096
OPENER, PROD = "(The conversation begins.)", "(Go on.)"
"""Stand in for the user, who must speak first and last."""

_HINTS = (
    "model stream max_tokens metadata cache_control context_management service_tier speed "
    "diagnostics user_profile_id"
).split()
_SIGNED = json.Decoder(list[events.Thinking | events.Redacted])
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")


def to_prompt(request: Request) -> Prompt:
    top = requests.opened(request, "messages")
    system = _parts(top, "system")
    messages = [turns.turn("system", system)] if system else []
    latest_effort = None
    for message in top.each("messages"):
        config = message.inside("output_config")
        latest_effort = config.take("effort", str) or latest_effort
        config.close()
        messages += _read_message(message)
    if messages[-1]["role"] == "assistant":
        raise untranslatable("messages", "a last turn by the assistant, to be continued")
    config, choice = top.inside("output_config"), top.inside("tool_choice")
    format = config.inside("format") if "format" in config else top.inside("output_format")
    by_budget = _effort(top.inside("thinking"))
    effort = config.take("effort", str) or by_budget
    prompt = turns.prompt(
        messages,
        tools=[_read_tool(tool) for tool in top.each("tools")],
        tool_choice=_read_choice(choice),
        parallel_tool_calls=not choice.take("disable_parallel_tool_use", bool),
        schema=format.take("schema", dict),
        max_tokens=request.max_tokens,
        temperature=top.take("temperature", float),
        top_p=top.take("top_p", float),
        stop=top.take("stop_sequences", list[str]),
        effort=latest_effort or effort,
    )
    format.close(unless={"type": ["json_schema"]})
    config.close("task_budget")
    choice.close()
    top.close(*_HINTS)
    return prompt


def _effort(thinking: Fields) -> str | None:
    budget_tokens = thinking.take("budget_tokens", int)
    thinking.close("type", "display")
    if budget_tokens is None:
        return None
    return "low" if budget_tokens < 4096 else "medium" if budget_tokens < 16384 else "high"


def _read_choice(choice: Fields) -> str:
    match kind := choice.take("type", str, "auto"):
        case "auto" | "none":
            return kind
        case "any":
            return "required"
        case "tool":
            return choice.need("name", str)
    raise choice.refuse("type", kind)


def _read_tool(tool: Fields) -> Json:
    if (kind := tool.take("type", str, "custom")) != "custom":
        raise tool.refuse("type", kind)
    description = tool.take("description", str, "")
    if examples := tool.take("input_examples", list):
        description += f"\n\nExamples of input: {dumps(examples)}"
    name, schema = tool.need("name", str), tool.need("input_schema", dict)
    made = turns.tool(name, description, schema, tool.take("strict", bool))
    tool.close(
        "cache_control",
        "defer_loading",
        "eager_input_streaming",
        unless={"allowed_callers": [["direct"]]},
    )
    return made


def _read_message(message: Fields) -> list[Message]:
    role = message.need("role", str)
    if role not in ("user", "assistant", "system"):
        raise message.refuse("role", role)
    words = message.text("content")
    parts = [] if words is None else [turns.text(words)]
    results, calls, reasoning, signatures = [], [], "", []
    for block in message.each("content"):
        match role, (kind := block.need("type", str)):
            case "user", "tool_result":
                failed = block.take("is_error", bool)
                result = turns.turn("tool", _parts(block, "content"), is_error=failed)
                results.append(result | {"tool_call_id": block.need("tool_use_id", str)})
            case "assistant", "tool_use":
                id, name = block.need("id", str), block.need("name", str)
                calls.append(turns.call(ToolCall(id, name, dumps(block.need("input", dict)))))
            case "assistant", "thinking":
                reasoning += block.need("thinking", str)
                signatures.append(block.take("signature", str, ""))
            case "assistant", "redacted_thinking":
                signatures.append(block.need("data", str))
            case _:
                parts.append(_read_part(block, kind))
        block.close("cache_control", unless={"caller": [{"type": "direct"}]})
    message.close()
    if role == "assistant":
        return [turns.model_turn(parts, calls, reasoning, signatures)]
    return results if results and not parts else [*results, turns.turn(role, parts)]


def _parts(holder: Fields, name: str) -> list[Json]:
    if (words := holder.text(name)) is not None:
        return [turns.text(words)]
    return [_read_part(block, block.need("type", str)) for block in holder.each(name)]


def _read_part(block: Fields, kind: str) -> Json:
    if kind == "text":
        made = turns.text(block.need("text", str))
        block.take("citations", list)
        block.take("parsed_output", object)
    elif kind == "image":
        source = block.inside("source")
        if source.need("type", str) == "base64":
            made = turns.image(
                f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
            )
        else:
            made = turns.image(source.need("url", str))
        source.close()
    else:
        raise block.refuse("type", kind)
    block.close("cache_control")
    return made


def from_prompt(prompt: Prompt, model: str) -> bytes:
    if prompt.seed is not None:
        raise untranslatable("seed")
    if (prompt.temperature or 0) > 1:
        raise untranslatable("temperature", "more than 1")
    if prompt.schema == turns.ANY_OBJECT:
        raise untranslatable("response_format", "json_object")
    messages = turns.paired(prompt.messages)
    n = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    effort = {"none": None, "minimal": "low"}.get(prompt.effort or "none", prompt.effort)
    format = None if prompt.schema is None else {"type": "json_schema", "schema": prompt.schema}
    body = present(
        model=model,
        max_tokens=prompt.max_tokens or DEFAULT_MAX_TOKENS,
        stream=True,
        temperature=prompt.temperature,
        top_p=prompt.top_p,
        stop_sequences=prompt.stop or None,
        output_config=present(effort=effort, format=format) or None,
        system="\n\n".join(map(turns.text_of, messages[:n])) or None,
        messages=_alternating(messages[n:]),
    )
    # The API refuses thinking together with a forced call.
    if effort and (not prompt.tools or prompt.tool_choice in ("auto", "none")):
        body["thinking"] = {"type": "adaptive"}
    if prompt.tools:
        body |= {"tools": list(_tools(prompt)), "tool_choice": _choice(prompt)}
    return json.encode(body)


def _tools(prompt: Prompt) -> Iterator[Json]:
    for function in (tool.function for tool in prompt.tools):
        yield present(
            name=function.name,
            description=function.description or None,
            input_schema=turns.ANY_OBJECT | (function.parameters or turns.NO_PARAMETERS),
            strict=function.strict or None,
        )


def _choice(prompt: Prompt) -> Json:
    kind = {"auto": "auto", "none": "none", "required": "any"}.get(prompt.tool_choice)
    choice: Json = {"type": kind} if kind else {"type": "tool", "name": prompt.tool_choice}
    if not prompt.parallel_tool_calls and kind != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _alternating(messages: list[Message]) -> list[Json]:
    made: list[Json] = [{"role": "user", "content": []}]
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = _blocks(message)
        if blocks and role != made[-1]["role"]:
            made.append({"role": role, "content": []})
        made[-1]["content"] += blocks
    made[0]["content"] = made[0]["content"] or [turns.text(OPENER)]
    if made[-1]["role"] == "assistant":
        made.append({"role": "user", "content": [turns.text(PROD)]})
    for turn in made[::2]:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    return made


def _blocks(message: Message) -> list[object]:
    # The API refuses a block of text that is blank.
    parts = turns.parts_of(message)
    content = [_image(p) if "image_url" in p else p for p in parts if p.get("text", ".").strip()]
    match message["role"]:
        case "system" if content:
            return [turns.text(f"<system>\n{turns.text_of(message)}\n</system>")]
        case "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            return [result | present(content=content or None, is_error=message.get("is_error"))]
    signed = seals.unseal("messages", message.get("reasoning_seal", ""), _SIGNED)
    return [*signed, *content, *map(_use, message.get("tool_calls", ()))]


def _use(call: Json) -> Json:
    name, text = call["function"]["name"], call["function"]["arguments"]
    # A model's broken arguments stay in the history, beside the error that they caused.
    arguments = {"malformed_arguments": text} if as_object(text) is None else as_object(text)
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _image(part: Json) -> Json:
    url = part["image_url"]["url"]
    source = {"type": "url", "url": url}
    if inline := _DATA_URL.match(url):
        source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "image", "source": source}
