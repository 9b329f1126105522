"""What a model is asked, and what it answers, whichever backend serves it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

MAX_MESSAGES = 20_000

Message = dict[str, Any]
"""One turn, in the form of OpenAI's Chat Completions, with what that form lacks: a tool's turn may
hold images and say `is_error`, and a model's may have `reasoning_content` and `reasoning_seal`."""

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Literal["end", "length", "tools", "filtered"]


class Function(Struct, frozen=True, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None


class ToolSpec(Struct, frozen=True, tag_field="type", tag="function"):
    """A tool that the model may ask for."""

    function: Function


class Prompt(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[ToolSpec] = []
    tool_choice: str = "auto"
    """`auto`, `none`, `required`, or the name of the one tool that must be called."""
    schema: dict[str, Any] | None = None
    """A JSON Schema that the reply's text must satisfy."""
    max_tokens: Annotated[int, Meta(ge=1, le=10_000_000)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    stop: list[Annotated[str, Meta(min_length=1)]] = []
    strict: bool = True
    """False makes `schema` a guide, for backends that enforce only some schemas."""
    parallel_tool_calls: bool = True
    effort: Effort | None = None
    """How hard a model that can reason should do so."""


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON text, exactly as the model wrote it."""

    @property
    def args(self) -> dict[str, Any]:
        """The arguments, parsed. Raises ValueError if the model wrote no JSON object."""
        return json.decode(self.arguments or "{}", type=dict[str, Any])


class RefusedCall(Struct, frozen=True):
    call: ToolCall
    reason: str


class Usage(Struct, frozen=True, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    """The kernel's estimate of the prompt tokens that this domain had already cached."""
    estimated: bool = False
    """Whether the kernel had to estimate the first two, because the backend gave none."""
    reasoning_tokens: int = 0
    """Those of the completion's tokens that went on reasoning, if the backend said."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Reply(Struct, frozen=True, omit_defaults=True):
    text: str
    tool_calls: list[ToolCall]
    stop: Stop
    usage: Usage
    reasoning: str = ""
    seal: str = ""
    """The reasoning as its backend signed or encrypted it. Only that API is ever sent it back."""
    refused: list[RefusedCall] = []
    """Calls that the model made and the agent may not have. `text` explains each."""

    @property
    def message(self) -> Message:
        """This reply as the next turn of a conversation."""
        turn: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            turn["reasoning_content"] = self.reasoning
        if self.seal:
            turn["reasoning_seal"] = self.seal
        if self.tool_calls:
            turn["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in self.tool_calls
            ]
        return turn

    def json(self) -> Any:
        """The text, parsed. For replies that were held to a schema."""
        return json.decode(self.text)
