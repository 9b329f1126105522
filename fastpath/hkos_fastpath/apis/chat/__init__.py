"""OpenAI's Chat Completions."""

from hkos_fastpath.apis.chat.chunks import is_output
from hkos_fastpath.apis.chat.prompts import from_prompt, to_prompt
from hkos_fastpath.apis.chat.reading import Reader as reader
from hkos_fastpath.apis.chat.relaying import Relay as relay
from hkos_fastpath.apis.chat.request import forward, parse, resumes_at
from hkos_fastpath.apis.chat.writing import Writer as writer
from hkos_fastpath.apis.openai_style import error, headers
from hkos_fastpath.apis.requests import gist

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

PATH = "/chat/completions"
