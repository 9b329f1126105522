"""How `hkos tools accept` prompts the fast path to ask the core about suspended tools again.

The bell is the modification time of the one folder that both can reach. It grants nothing, so a
stray ring is harmless. Asking the core on a timer would not be: each question may add a record.
"""

import os

from hkos.home import Home


def ring(home: Home) -> None:
    os.utime(home.links)


def last_rung(home: Home) -> int:
    return home.links.stat().st_mtime_ns
