"""Anthropic's Messages."""

from hkos_fastpath.apis.messages.events import error, is_output
from hkos_fastpath.apis.messages.prompts import from_prompt, to_prompt
from hkos_fastpath.apis.messages.reading import Reader as reader
from hkos_fastpath.apis.messages.relaying import Relay as relay
from hkos_fastpath.apis.messages.request import forward, headers, parse, resumes_at
from hkos_fastpath.apis.messages.writing import Writer as writer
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

PATH = "/messages"
