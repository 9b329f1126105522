"""Reads weights by hand, since the safetensors package has no bfloat16 for numpy."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from msgspec import json
from numpy.typing import NDArray

from hkos.abi.errors import Unavailable

Weights = NDArray[np.float32]


@dataclass(frozen=True)
class Tensor:
    """It stays on disk until it is read."""

    name: str
    dtype: str
    shape: list[int]
    raw: NDArray[np.uint8]

    def whole(self) -> Weights:
        return self._widen(self.raw).reshape(self.shape)

    def rows(self, which: list[int]) -> Weights:
        return self._widen(self.raw.reshape(self.shape[0], -1)[which])

    def _widen(self, raw: NDArray[np.uint8]) -> Weights:
        if self.dtype not in ("BF16", "F16", "F32"):
            raise Unavailable(f"its tensor {self.name} is already quantised, as {self.dtype}")
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[self.dtype])


def tensors(file: Path) -> list[Tensor]:
    content = np.asarray(np.memmap(file, mode="r"))
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.decode(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return [
        Tensor(name, entry["dtype"], entry["shape"], content[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    ]
