"""Refusals: values inside a state machine and on the wire, exceptions everywhere else."""

from msgspec import Struct


class Refusal(Struct, frozen=True, omit_defaults=True):
    """A typed code, and a sentence that names the cause and the next step."""

    code: str
    message: str
    id: str = ""
    recorded: bool = False
    """Whether the audit log has it already."""

    def error(self) -> "KernelError":
        kinds = {kind.__name__: kind for kind in KernelError.__subclasses__()}
        return kinds.get(self.code, KernelError)(self.message, self.id, self.recorded)


class KernelError(Exception):
    """The kernel refused a call, or could not finish it."""

    def __init__(self, message: str, id: str = "", recorded: bool = False) -> None:
        super().__init__(message)
        self.id, self.recorded = id, recorded

    @classmethod
    def because(cls, message: str, id: str = "") -> Refusal:
        return Refusal(cls.__name__, message, id)

    def refusal(self) -> Refusal:
        return Refusal(type(self).__name__, str(self), self.id, self.recorded)


class Denied(KernelError):
    """The caller lacks the right, or a rule forbids the call."""


class OverBudget(KernelError):
    """The call does not fit a context, token, time or risk budget."""


class ApprovalPending(KernelError):
    """The call is held as `id`. Once an operator approves it, the same call goes through, once."""


class InDoubt(KernelError):
    """Effect `id` may or may not have happened. It stays charged and is not run again."""


class ToolFailed(KernelError):
    """The tool failed, and nothing irreversible happened."""


class Invalid(KernelError):
    """The call is malformed, or past a stated limit."""


class Conflict(KernelError):
    """A compare-and-swap found another version."""


class Unavailable(KernelError):
    """A part of the kernel, or a model, cannot serve now. The call may be tried again."""
