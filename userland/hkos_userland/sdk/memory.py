"""`task.memory`."""

from hkos_userland.sdk.methods import AsyncCalls, Calls


class Memory(Calls):
    pass


class AsyncMemory(AsyncCalls):
    pass
