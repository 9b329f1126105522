"""`hkos bench memory`: what search finds, how fast, and what a cached read costs."""

from argparse import Namespace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from hkos_bench.memory import locomo, recall, scale
from hkos_bench.report import Report

COHERENCE = "hkos_bench.memory.coherence"


def run(options: Namespace) -> Report:
    if options.data:
        parts = [recall.run(locomo.load(options.data))]
    else:
        parts = [Report("", {}, missing={"recall": "--data names no folder of conversations"})]
    parts.append(scale.run(options.items))
    if find_spec(COHERENCE):
        parts.append(import_module(COHERENCE).run(options))
    merged: dict[str, Any] = {
        name: {key: value for part in parts for key, value in getattr(part, name).items()}
        for name in ("figures", "at_least", "at_most", "missing", "tables")
    }
    return Report("\n".join(part.method for part in parts if part.method), **merged)
