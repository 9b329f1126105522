"""Responses requests, to and from the internal form."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import json

from hkos.abi.chat import Message, Prompt, ToolCall
from hkos_fastpath.apis import openai_style, requests, seals, turns
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Fields, Json, dumps, present, untranslatable
from hkos_fastpath.apis.responses import items, tools
from hkos_fastpath.apis.verdicts import qualified

_HINTS = (
    *openai_style.HINTS,
    *"max_output_tokens client_metadata context_management truncation max_tool_calls".split(),
)
_IDLE: dict[str, list[object]] = {"background": [False], "top_logprobs": [0]}
_LOGPROBS = "message.output_text.logprobs"
_ITEM_HINTS = ("id", "status", "phase", "created_by", "parsed_arguments")
_DIRECT = {"caller": [{"type": "direct"}]}
_BY_MODEL = ("assistant", "reasoning", "function_call", "custom_tool_call")
_ENCRYPTED = json.Decoder(list[items.Reasoning])

_Kinded = tuple[str, Fields]


def opened(request: Request) -> tuple[Fields, list[_Kinded], dict[str, tools.Offered]]:
    """The request, its items, each with its role or else its type, and its tools."""
    top = requests.opened(request, "input")
    listed, history = top.each("tools"), []
    for item in top.each("input"):
        kind = item.take("type", str, "message")
        if kind == "additional_tools":
            listed += item.each("tools")
        else:
            history.append((item.need("role", str) if kind == "message" else kind, item))
    return top, history, tools.offered(listed)


def to_prompt(request: Request) -> Prompt:
    top, history, offered = opened(request)
    instructions = top.take("instructions", str)
    messages = [turns.turn("system", [turns.text(instructions)])] if instructions else []
    for by_model, run in groupby(history, lambda kinded: kinded[0] in _BY_MODEL):
        kinded = list(run)
        messages += [_model_turn(kinded)] if by_model else [_other_turn(*each) for each in kinded]
    text, reasoning = top.inside("text"), top.inside("reasoning")
    if _LOGPROBS in top.take("include", list[str], []):
        raise top.refuse("include", _LOGPROBS)
    prompt = turns.prompt(
        messages,
        tools=[tool.function for tool in offered.values()],
        tool_choice=top.text("tool_choice") or _chosen(top.inside("tool_choice")),
        parallel_tool_calls=top.take("parallel_tool_calls", bool),
        max_tokens=request.max_tokens,
        temperature=top.take("temperature", float),
        top_p=top.take("top_p", float),
        effort=reasoning.take("effort", str),
        **openai_style.read_format(text.inside("format")),
    )
    text.close("verbosity")
    reasoning.close("summary", "generate_summary", "context")
    top.close(*_HINTS, unless=_IDLE)
    return prompt


def _chosen(choice: Fields) -> str | None:
    if (kind := choice.take("type", str)) not in (None, "function", "custom"):
        raise choice.refuse("type", kind or "")
    name = _name(choice) if kind else None
    choice.close()
    return name


def _name(holder: Fields) -> str:
    return qualified(holder.take("namespace", str), holder.need("name", str))


def _model_turn(run: list[_Kinded]) -> Message:
    parts, calls, reasoning, signatures = [], [], "", []
    for kind, item in run:
        if kind == "assistant":
            parts += _parts(item, "content")
        elif kind == "reasoning":
            summary, content = _parts(item, "summary"), _parts(item, "content")
            reasoning += turns.text_of({"content": summary or content})
            signatures.append(item.take("encrypted_content", str, ""))
        else:
            custom = kind == "custom_tool_call"
            text = (
                dumps({"input": item.need("input", str)}) if custom else item.need("arguments", str)
            )
            calls.append(turns.call(ToolCall(item.need("call_id", str), _name(item), text)))
        item.close(*_ITEM_HINTS, unless=_DIRECT)
    return turns.model_turn(parts, calls, reasoning, signatures)


def _other_turn(kind: str, item: Fields) -> Message:
    if kind in ("user", "system", "developer"):
        made = turns.turn("user" if kind == "user" else "system", _parts(item, "content"))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        made = turns.turn("tool", _parts(item, "output")) | {
            "tool_call_id": item.need("call_id", str)
        }
    else:
        raise item.refuse("type", kind)
    item.close(*_ITEM_HINTS, "name", "namespace", unless=_DIRECT)
    return made


def _parts(holder: Fields, name: str) -> list[Json]:
    words = holder.text(name)
    return [*map(_part, holder.each(name))] if words is None else [turns.text(words)]


def _part(part: Fields) -> Json:
    match kind := part.need("type", str):
        case "input_text" | "output_text" | "summary_text" | "reasoning_text" | "text":
            made = turns.text(part.need("text", str))
        case "refusal":
            made = turns.text(part.need("refusal", str))
        case "input_image":
            made = turns.image(part.need("image_url", str), part.take("detail", str))
        case _:
            raise part.refuse("type", kind)
    part.close("id", "annotations", "logprobs", "parsed", *turns.CACHE_MARKS)
    return made


def from_prompt(prompt: Prompt, model: str) -> bytes:
    if prompt.seed is not None or prompt.stop:
        raise untranslatable("stop" if prompt.stop else "seed")
    format = openai_style.write_format(prompt)
    body = present(
        model=model,
        max_output_tokens=prompt.max_tokens,
        stream=True,
        # Nothing is left at the provider, so reasoning must come back to be of use again.
        store=False,
        include=["reasoning.encrypted_content"] if prompt.effort not in (None, "none") else None,
        temperature=prompt.temperature,
        top_p=prompt.top_p,
        reasoning=prompt.effort and {"effort": prompt.effort},
        text=format and {"format": format},
        input=[item for message in turns.paired(prompt.messages) for item in _items(message)],
    )
    if prompt.tools:
        choice = prompt.tool_choice
        body["tool_choice"] = (
            choice if choice in turns.TOOL_CHOICES else {"type": "function", "name": choice}
        )
        body["parallel_tool_calls"] = prompt.parallel_tool_calls
        body["tools"] = [
            {
                "type": "function",
                "name": function.name,
                "description": function.description,
                "parameters": function.parameters or turns.NO_PARAMETERS,
                # Here alone, a function is strict unless it says otherwise.
                "strict": bool(function.strict),
            }
            for function in (tool.function for tool in prompt.tools)
        ]
    return json.encode(body)


def _items(message: Message) -> Iterator[object]:
    if message["role"] == "tool":
        output = _content(turns.flagged(message))
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}
        return
    yield from seals.unseal("responses", message.get("reasoning_seal", ""), _ENCRYPTED)
    if message["content"] or "tool_calls" not in message:
        yield {"type": "message", "role": message["role"], "content": _content(message)}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _content(message: Message) -> str | list[Json]:
    if isinstance(message["content"], str):
        return message["content"]
    return [
        {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
        if (image := part.get("image_url"))
        else {"type": "input_text", "text": part["text"]}
        for part in message["content"]
    ]
