"""OpenVINO with its telemetry off. Import it from here, and from nowhere else."""

import sys

# Importing OpenVINO sends an analytics event, unless this package fails to import.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402
from openvino import opset15 as op  # noqa: E402

__all__ = ["cause", "genai", "op", "openvino"]


def cause(fault: Exception) -> str:
    """The last line of one of its errors. Those before it name C++ sources."""
    return str(fault).strip().rpartition("\n")[2][:300]
