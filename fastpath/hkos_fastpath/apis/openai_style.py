"""What Chat Completions and Responses have in common."""

from collections.abc import Mapping

from msgspec import json

from hkos.abi.chat import Prompt
from hkos_fastpath.apis import turns
from hkos_fastpath.apis.decoding import Fields, Json

HINTS = (
    "model stream stream_options user safety_identifier metadata store service_tier "
    "prompt_cache_key prompt_cache_options prompt_cache_retention"
).split()
_ERRORS = {
    401: "authentication_error",
    402: "insufficient_quota",
    403: "permission_error",
    429: "rate_limit_error",
}


def error(status: int, code: str, message: str) -> bytes:
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})


def headers(key: str | None, caller: Mapping[str, str]) -> dict[str, str]:
    sent = {"content-type": "application/json"}
    if key:
        sent["authorization"] = f"Bearer {key}"
    if beta := caller.get("openai-beta"):
        sent["openai-beta"] = beta
    return sent


def read_function(function: Fields, name: str, preface: str = "") -> Json:
    made = turns.tool(
        name,
        preface + function.take("description", str, ""),
        function.take("parameters", dict, {}),
        function.take("strict", bool),
    )
    function.close("defer_loading", "output_schema")
    return made


def read_format(format: Fields, inside: str | None = None) -> Json:
    """The fields of a `Prompt` that ask for structured output."""
    made: Json = {}
    match kind := format.take("type", str, "text"):
        case "json_object":
            made = {"schema": turns.ANY_OBJECT}
        case "json_schema":
            spec = format.inside(inside) if inside else format
            schema: Json = spec.need("schema", dict)
            if description := spec.take("description", str):
                schema = {"description": description} | schema
            made = {"schema": schema, "strict": spec.take("strict", bool, False)}
            spec.close("name")
        case _ if kind != "text":
            raise format.refuse("type", kind)
    format.close("name")
    return made


def write_format(prompt: Prompt, inside: str | None = None) -> Json | None:
    if prompt.schema is None:
        return None
    if prompt.schema == turns.ANY_OBJECT:
        # Strict mode has no way to say "any object".
        return {"type": "json_object"}
    spec = {"name": "reply", "schema": prompt.schema, "strict": prompt.strict}
    return {"type": "json_schema"} | ({inside: spec} if inside else spec)
