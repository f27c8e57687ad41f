"""Which backend runs a plan."""

import torch

from kvpass.errors import KVPassError
from kvpass.kernels.backend import Backend
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.native_backend import NativeBackend
from kvpass.kernels.plan import Plan
from kvpass.kernels.program import Program
from kvpass.kernels.torch_backend import TorchBackend


def choose_backend(wanted: str, device: torch.device) -> str:
    available = [*native_backends(), "torch"] if device.type == "cpu" else ["torch"]
    if wanted == "auto":
        return available[0]
    if wanted not in available:
        where = "this CPU" if device.type == "cpu" else f"the device {device}"
        valid = ", ".join(map(repr, ["auto", *available]))
        raise KVPassError(f"backend={wanted!r} cannot run on {where}. Valid values here: {valid}.")
    return wanted


def make_backend(name: str, plan: Plan, device: torch.device) -> Backend:
    if name == "torch":
        return TorchBackend(plan, device)
    return NativeBackend(name, plan, make_program(name, device, repeats=True))


def make_program(name: str, device: torch.device, repeats: bool) -> Program:
    """`repeats` says that the same instructions will run on the same tensors again and again."""
    return CpuProgram(native_backends()[name])
