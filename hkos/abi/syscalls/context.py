"""The calls of `task.ctx`."""

from hkos.abi.syscalls.base import Row

TABLE: dict[str, Row] = {}
