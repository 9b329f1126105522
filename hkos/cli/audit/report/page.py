"""Fills the templates. Every value passes through `inert` and is then escaped."""

import time
from base64 import b64encode
from collections.abc import Iterator
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hkos.abi.policy import show
from hkos.cli.audit.report.diagram import draw
from hkos.cli.output import inert, number
from hkos.cli.rules import rule_fields
from hkos_userland.forensics.causes.wording import title
from hkos_userland.forensics.report import Facts
from hkos_userland.forensics.selection import verdict_of


def render(facts: Facts) -> Iterator[str]:
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else inert(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"utc": _utc, "number": number, "amount": show}
    pages.filters |= {"words": title, "verdict": verdict_of, "drawn": draw, "rules": rule_fields}
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    pages.globals |= {
        "style": Markup(style),
        "style_hash": b64encode(sha256(style.encode()).digest()).decode(),
        "listed": {row.seq for row in facts.rows},
    }
    return pages.get_template("page.html").generate(facts=facts, now_ns=time.time_ns())


def _utc(at_ns: int) -> str:
    """A report travels, so it does not use the host's zone."""
    try:
        return f"{datetime.fromtimestamp(at_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3]
    except (OverflowError, OSError, ValueError):
        return f"{at_ns} ns"
