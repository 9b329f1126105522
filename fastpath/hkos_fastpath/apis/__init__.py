"""The three model APIs, as codecs with no I/O. `contract` says what each provides."""

from hkos_fastpath.apis import chat
from hkos_fastpath.apis.contract import Api

APIS: dict[str, Api] = {"chat": chat}
