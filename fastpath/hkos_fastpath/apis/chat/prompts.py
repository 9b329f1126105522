"""Chat Completions requests, to and from the internal form."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import json

from hkos.abi.chat import Message, Prompt
from hkos_fastpath.apis import openai_style, requests, turns
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Fields, Json, present

_HINTS = (*openai_style.HINTS, "max_tokens", "max_completion_tokens", "prediction", "verbosity")
_IDLE: dict[str, list[object]] = {
    "n": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
}


def to_prompt(request: Request) -> Prompt:
    top = requests.opened(request, "messages")
    stop = top.text("stop")
    prompt = turns.prompt(
        [turns.checked(message) for message in top.each("messages")],
        tools=[_tool(tool) for tool in top.each("tools")],
        tool_choice=top.text("tool_choice") or _chosen(top.inside("tool_choice")),
        parallel_tool_calls=top.take("parallel_tool_calls", bool),
        max_tokens=request.max_tokens,
        temperature=top.take("temperature", float),
        top_p=top.take("top_p", float),
        seed=top.take("seed", int),
        stop=[stop] if stop else top.take("stop", list[str]),
        effort=top.take("reasoning_effort", str),
        **openai_style.read_format(top.inside("response_format"), "json_schema"),
    )
    top.close(*_HINTS, unless=_IDLE)
    return prompt


def _function(holder: Fields) -> Fields:
    if (kind := holder.take("type", str, "function")) != "function":
        raise holder.refuse("type", kind)
    function = holder.inside("function")
    holder.close(*turns.CACHE_MARKS)
    return function


def _tool(tool: Fields) -> Json:
    function = _function(tool)
    return openai_style.read_function(function, function.need("name", str))


def _chosen(choice: Fields) -> str | None:
    if "type" in choice:
        return _function(choice).need("name", str)
    choice.close()
    return None


def from_prompt(prompt: Prompt, model: str) -> bytes:
    body = present(
        model=model,
        max_tokens=prompt.max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        temperature=prompt.temperature,
        top_p=prompt.top_p,
        seed=prompt.seed,
        stop=prompt.stop or None,
        reasoning_effort=prompt.effort,
        response_format=openai_style.write_format(prompt, "json_schema"),
        messages=list(_messages(prompt.messages)),
    )
    if prompt.tools:
        choice = prompt.tool_choice
        named = {"type": "function", "function": {"name": choice}}
        body |= {
            "tools": prompt.tools,
            "tool_choice": choice if choice in turns.TOOL_CHOICES else named,
        }
        if not prompt.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    return json.encode(body)


def _messages(messages: list[Message]) -> Iterator[Message]:
    """Takes out what the internal form adds. An SDK agent's other fields go on as they are."""
    for _, run in groupby(messages, lambda message: message.get("role")):
        images: list[Json] = []
        for message in run:
            if "reasoning_seal" in message:
                message = {k: v for k, v in message.items() if not k.startswith("reasoning_")}
            elif message.get("role") == "tool" and (
                "is_error" in message or isinstance(message.get("content"), list)
            ):
                result = turns.flagged(turns.checked(Fields(message, "messages[]")))
                images += [part for part in turns.parts_of(result) if part["type"] != "text"]
                message = result | {"content": turns.text_of(result)}
            yield message
        # Only a user's message may hold images, and none may come between two results.
        if images:
            yield turns.turn("user", [turns.text("The tool results hold these images."), *images])
