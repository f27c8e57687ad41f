"""Whether the kernels can run on a device, and what they need to know of it."""

import importlib.util
import sys
from dataclasses import dataclass
from typing import Any

import torch

# bf16 on tensor cores begins with Ampere.
_MIN_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for sm_90, and 0 for Triton's interpreter
    shared_bytes: int  # the most that one program may use
    overlaps: bool  # a kernel starts while those before it still run


def target_of(device: torch.device, has_settled_weights: bool) -> Target:
    """A kernel that starts early reads its weights early, so the kernel before it must not be making them."""
    if is_interpreted():
        return Target(0, 1 << 20, overlaps=False)
    found: Any = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    return Target(capability, found.shared_memory_per_block_optin, has_settled_weights and capability >= 90)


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
    if torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        return f"the kernels need compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
    return None


def is_interpreted() -> bool:
    import triton

    # Kernels stay what they were when they were imported.
    imported = sys.modules.get("kvpass.kernels.triton.primitives")
    return bool(getattr(imported, "INTERPRETED", triton.knobs.runtime.interpret))
