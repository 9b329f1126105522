"""OpenAI's Responses."""

from hkos_fastpath.apis.openai_style import error, headers
from hkos_fastpath.apis.requests import gist
from hkos_fastpath.apis.responses.events import is_output
from hkos_fastpath.apis.responses.prompts import from_prompt, to_prompt
from hkos_fastpath.apis.responses.reading import Reader as reader
from hkos_fastpath.apis.responses.relaying import Relay as relay
from hkos_fastpath.apis.responses.request import forward, parse, resumes_at
from hkos_fastpath.apis.responses.writing import Writer as writer

__all__ = [
    "PATH",
    "error",
    "forward",
    "from_prompt",
    "gist",
    "headers",
    "is_output",
    "parse",
    "reader",
    "relay",
    "resumes_at",
    "to_prompt",
    "writer",
]

PATH = "/responses"
