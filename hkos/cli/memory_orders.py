"""`hkos memory erase` and `trust`."""

from argparse import Namespace
from collections.abc import Iterator

from hkos.abi import records as ev
from hkos.abi.errors import Conflict, Denied, Invalid
from hkos.abi.pages import Page
from hkos.cli.audit.keeping import confirm, keeping, side_effects, some
from hkos.cli.memory import kept, page, text
from hkos.cli.output import clock, inert, json_text, print_json
from hkos.steward import erasure, forgetting, orders
from hkos.steward.forgetting import Forgetting
from hkos_policies.problems import ConfigError


def erase(options: Namespace) -> None:
    names = [*map(text, options.keys + options.prefix)]
    if not (names and all(names)) or any("*" in name for name in names):
        raise ConfigError("give keys, or --prefix with how they begin; neither holds a *")
    if any(name[0] == "~" for name in names):
        raise Invalid("a key that begins with ~ is a task's own; use hkos audit erase TASK")
    patterns = [*options.keys, *(f"{prefix}*" for prefix in options.prefix)]
    order = forgetting.Order(patterns, options.readers, options.copies)
    with keeping("erase memory") as home:
        plans = [forgetting.foresee(home, order)]

    def anew() -> erasure.Erasure:
        plans.append(forgetting.foresee(home, order))
        return plans[-1].erasure

    if plans[0].erasure.slots:
        confirm(options, _consequences(plans[0]), "This cannot be undone. Erase?")
        with keeping("erase memory") as home:
            erasure.carry_out(home, anew)
    if options.json:
        print_json(plans[-1])
    elif (done := plans[-1].erasure).slots:
        tasks = f", and the payloads of {some(done.tasks)}" * bool(done.tasks)
        print(inert(f"Erased {some(done.keys)}{tasks}."))
    else:
        print("It was erased already, or never held a value.")


def trust(options: Namespace) -> None:
    with keeping("trust an entry") as home:
        orders.flush(home)
        shown = _present(options.key, options.version)
    if shown.labels:
        if options.version is None:
            try:
                asking = Namespace(json=options.json, yes=False)
                confirm(asking, _whole(shown), "Trust it?")
            except Denied:
                hint = f"to trust what is shown above, add --version {shown.version}"
                raise Denied(f"nothing is changed; {hint}") from None
        with keeping("trust an entry") as home:
            _present(shown.key, shown.version)
            orders.declare(home, ev.Cleared(shown.key, shown.version), [shown.key])
            _present(shown.key, shown.version)
    if options.json:
        print_json({"key": shown.key, "version": shown.version, "cleared": shown.labels})
    else:
        state = f"is no longer {' or '.join(shown.labels)}" if shown.labels else "has no label"
        print(inert(f"Version {shown.version} of {shown.key} {state}."))


def _present(key: str, version: int | None) -> Page:
    if not (found := next(kept(key), None)) or found.key != key:
        raise Invalid(f'memory holds no "{key}"; hkos memory search shows whole keys')
    if version not in (None, now := found.entry.version):
        raise Conflict(f'"{key}" is at version {now}, not {version}; read it again')
    return page(key, found.entry)


def _whole(shown: Page) -> Iterator[str]:
    """All that its writer chose, uncut, since all of it is about to be believed."""
    yield f"{shown.key}, version {shown.version}, is {' and '.join(shown.labels)}."
    yield f"  written     {clock(shown.written_ns)} by {shown.writer}"
    for name in ("kind", "tags", "summary", "provenance", "value"):
        if getattr(shown, name) or name == "value":
            yield f"  {name:<10}  {json_text(getattr(shown, name))}"
    yield "Once trusted, it labels no reader, and may supply the target of an effect."


def _consequences(plan: Forgetting) -> Iterator[str]:
    """Nothing that is destroyed is left out of its list."""
    doomed = plan.erasure
    yield "Erases every version of these keys, with their summaries and vectors:"
    added = set(plan.derived)
    yield from (f"  {key}" + "  (holds a copy)" * (key in added) for key in doomed.keys)
    if doomed.tasks:
        yield "Erases ALL the goals, prompts, replies, arguments and results of these tasks:"
        yield from (f"  {task}" for task in doomed.tasks)
        yield from side_effects(doomed)
    yield "These stay:"
    yield "  the keys' names, and the records of who wrote and read them"
    if plan.copies_left:
        yield f"  other keys that hold some of the text: {some(plan.copies_left)}; see --copies"
    if plan.readers_left:
        yield f"  tasks that had it, but show no copy: {some(plan.readers_left)}; see --readers"
        yield "    a few words, a paraphrase or an encoding is not found; a live one may use it yet"
    if plan.retired:
        yield f"  copies in tasks that read it only in the {plan.retired} retired records"
    yield "  copies in tasks that had the text from elsewhere, and in workspaces"
    yield "  backups, bundles and exports made before now, and whatever models and tools kept"
