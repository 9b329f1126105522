"""How one of the project's modules is run as a program."""

import sys


def module(name: str, *arguments: str) -> list[str]:
    """`-P` keeps the working folder off the path, so that no file there can pass for ours."""
    return [sys.executable, "-P", "-m", name, *arguments]
