"""The calls of `task.memory`."""

from hkos.abi.syscalls.base import Row

TABLE: dict[str, Row] = {}
