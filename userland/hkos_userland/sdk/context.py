"""`task.ctx`."""

from hkos_userland.sdk.methods import AsyncCalls, Calls


class Context(Calls):
    pass


class AsyncContext(AsyncCalls):
    pass
