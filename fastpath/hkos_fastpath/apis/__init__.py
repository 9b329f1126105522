"""The three model APIs, as codecs with no I/O. `contract` says what each provides."""

from hkos_fastpath.apis import chat, messages, responses
from hkos_fastpath.apis.contract import Api

APIS: dict[str, Api] = {"chat": chat, "responses": responses, "messages": messages}
