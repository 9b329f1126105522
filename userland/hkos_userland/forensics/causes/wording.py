"""A step in a few words. They hold agents' text as it is: make it inert before it is shown."""

from hkos_userland.forensics.causes.graph import Step

_TITLES = {
    "effect": "effect {}",
    "hold": "held call to {}",
    "refusal": "refusal of {}",
    "call": "call to {}",
    "result": "result of {}",
    "reply": "model's reply",
    "message": "{} in the prompt",
    "goal": "task's goal",
    "write": "write to {}",
    "read": "read of {}",
    "checkpoint": "checkpoint {}",
    "restore": "restore of {}",
    "connection": "connection to {}",
}


def title(step: Step) -> str:
    what = _TITLES[step.kind].format(step.name)
    return f"{what} ({step.gone})" if step.gone else what
