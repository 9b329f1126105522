"""The one way in which the benchmarks count CPU."""

import psutil


def used_s(processes: list[psutil.Process]) -> float:
    """User and system time so far, without their children's."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)
