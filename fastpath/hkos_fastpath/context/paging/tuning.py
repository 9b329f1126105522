"""From what the operator wrote for an agent, to a pager."""

import inspect
import logging
import math
import sys
import traceback
from functools import lru_cache
from types import ModuleType

from msgspec import Struct

from hkos_fastpath.context.paging.pager import Pager, Target
from hkos_fastpath.context.paging.policies import BUILT_IN, LRU, Policy
from hkos_fastpath.context.paging.slots import Now, Slot
from hkos_policies.schema import Agent, Plugin


class Tuning(Struct, frozen=True):
    """It may hold code to run, so it is never built from anything that an agent can write."""

    eviction: str | Plugin = "utility"
    target: Target = None
    batch: float = 0

    @classmethod
    def of(cls, agent: Agent) -> "Tuning":
        return cls(agent.eviction, agent.context_target, agent.eviction_batch)

    def pager(self, window: int) -> Pager:
        named = self.eviction
        policy = BUILT_IN[named] if isinstance(named, str) else _loaded(named)
        return Pager(window, policy, target=self.target, batch=self.batch)


class PluginError(Exception):
    """Says what went wrong, and on which line."""


def load(plugin: Plugin) -> Policy:
    """Run its text. Whatever goes wrong, now or when it scores, is a `PluginError`."""
    module = ModuleType(f"hkos_eviction_{abs(hash(plugin))}")
    module.__file__ = plugin.path
    sys.modules[module.__name__] = module  # where dataclasses look for it
    try:
        exec(compile(plugin.source, plugin.path, "exec"), vars(module))
    except BaseException as error:  # noqa: BLE001 - not even its sys.exit may stop the kernel
        raise PluginError(_described(plugin, error)) from None
    if not callable(function := vars(module).get(plugin.function)):
        raise PluginError(f"{plugin.path} defines no function {plugin.function}")
    try:
        inspect.signature(function).bind("page", "now")
    except (TypeError, ValueError):
        raise PluginError(f"{plugin.path}: {plugin.function} must take (page, now)") from None

    def score(page: Slot, now: Now) -> float:
        try:
            if math.isnan(value := function(page, now)):
                raise ValueError("the score is NaN")
            return float(value)
        except BaseException as error:  # noqa: BLE001
            raise PluginError(_described(plugin, error)) from None

    return Policy(plugin.function, score)


@lru_cache(maxsize=64)
def _loaded(plugin: Plugin) -> Policy:
    """A pager goes on with LRU when its policy fails, so the operator has to be told."""
    try:
        policy = load(plugin)
    except PluginError as error:
        logging.error("evicting by LRU, since a policy does not load: %r", str(error))
        return LRU

    def score(page: Slot, now: Now) -> float:
        try:
            return policy.score(page, now)
        except PluginError as error:
            logging.error("a context now evicts by LRU, since its policy failed: %r", str(error))
            raise

    return Policy(policy.name, score)


def _described(plugin: Plugin, error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == plugin.path]
    if isinstance(error, SyntaxError) and error.lineno and not lines:
        lines = [error.lineno]
    where = f"{plugin.path}, line {lines[-1]}" if lines else f"{plugin.path}:{plugin.function}"
    return f"{where}: {traceback.format_exception_only(error)[-1].strip()[:500]}"
