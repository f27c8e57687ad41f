"""Whether the kernels can run on a device, and what they need to know of it."""

import importlib.util
import sys
from dataclasses import dataclass
from typing import Any

import torch

# bf16 on tensor cores begins with Ampere.
_LEAST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for sm_90, and 0 for Triton's interpreter
    shared_bytes: int  # the most that one program may use

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start while those before it still run."""
        return self.capability >= 90


def target_of(device: torch.device) -> Target:
    if is_interpreted():
        return Target(0, 1 << 20)
    found: Any = torch.cuda.get_device_properties(device)
    return Target(10 * found.major + found.minor, found.shared_memory_per_block_optin)


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, if they cannot."""
    if device.type not in ("cuda", "cpu") or (device.type == "cuda" and torch.version.hip):
        return f"there are no kernels for the device {'ROCm' if device.type == 'cuda' else device.type}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if is_interpreted():
        return None
    if device.type == "cpu":
        return "Triton needs a CUDA device, or TRITON_INTERPRET=1 for its interpreter"
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        return f"the kernels need compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
    return None


def is_interpreted() -> bool:
    import triton

    # Kernels stay what they were when they were imported.
    imported = sys.modules.get("kvpass.kernels.triton.primitives")
    return bool(getattr(imported, "INTERPRETED", triton.knobs.runtime.interpret))
