"""The kernel's own code, on a clock, a disk and links that a seed controls.

`clock`, `disk` and `links` stand in for the operating system, and `host` for the supervisor.
`agents` and `operators` are the workload. `books`, `bank` and `trail` are the oracle, which
shares no logic with the kernel. `life` joins them for one seed.
"""
