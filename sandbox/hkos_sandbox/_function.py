"""A Python function as a tool. This runs inside the sandbox."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from importlib import import_module
from typing import Any

from msgspec import MsgspecError, json

from hkos.abi.tools import Failed, Ready, Returned
from hkos_sandbox import _imports

_MAX_REASON_CHARS = 2000


class Function:
    def __init__(self, reference: str, folder: str) -> None:
        """Import `module:function`, which raises whatever the module does."""
        module, _, name = reference.partition(":")
        _imports.install()
        if folder not in sys.path:
            sys.path.insert(0, folder)
            sys.modules.pop(module.partition(".")[0], None)  # it may share a name with one of ours
        found: Any = reduce(getattr, name.split("."), import_module(module))
        self._function: Callable[..., Any] = found
        self._signature = inspect.signature(found)
        if inspect.iscoroutinefunction(found):
            import_module("asyncio")  # once, and not in every call

    def describe(self) -> Ready:
        parameters = self._signature.parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        schemas, definitions = json.schema_components([self._type_of(p) for p in named])
        for parameter, schema in zip(named, schemas, strict=True):
            if parameter.default is not parameter.empty:
                with suppress(TypeError, ValueError, MsgspecError):
                    schema["default"] = json.decode(json.encode(parameter.default))
        whole: dict[str, Any] = {
            "type": "object",
            "properties": {p.name: schema for p, schema in zip(named, schemas, strict=True)},
            "required": [p.name for p in named if p.default is p.empty],
            "additionalProperties": any(p.kind is p.VAR_KEYWORD for p in parameters),
        }
        if definitions:
            whole["$defs"] = definitions
        return Ready(inspect.getdoc(self._function) or "", whole)

    def call(self, arguments: bytes) -> Returned | Failed:
        try:
            keywords = json.decode(arguments, type=dict[str, Any])
            self._signature.bind(**keywords)
        except (MsgspecError, TypeError, RecursionError) as error:
            return Failed(f"the arguments do not fit: {error}"[:_MAX_REASON_CHARS], began=False)
        try:
            result = self._function(**keywords)
            if inspect.iscoroutine(result):
                result = import_module("asyncio").run(result)
            return Returned(json.encode(result))
        except BaseException as error:  # noqa: BLE001 (the tool's own code)
            return Failed(explain(error))

    def _type_of(self, parameter: inspect.Parameter) -> Any:
        """Its annotation if a schema can express that, so one odd type spoils no other."""
        hint = parameter.annotation
        try:
            if isinstance(hint, str):
                hint = eval(hint, inspect.unwrap(self._function).__globals__)
            json.schema(hint)
        except Exception:  # noqa: BLE001 (an annotation is the tool's own code)
            return Any
        return hint


def explain(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"[:_MAX_REASON_CHARS]
    return text.encode(errors="replace").decode()  # a file name may hold lone surrogates
