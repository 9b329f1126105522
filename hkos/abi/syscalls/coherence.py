"""The calls by which an agent caches memory."""

from hkos.abi.syscalls.base import Row

TABLE: dict[str, Row] = {}
