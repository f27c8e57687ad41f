"""Which backend runs a plan."""

import torch

from kvpass.errors import KVPassError, Unsupported
from kvpass.kernels.backend import Backend
from kvpass.kernels.cpu import extension
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.cpu.variants import backend_of, native_backends, variant_statuses
from kvpass.kernels.faults import Faults
from kvpass.kernels.native_backend import NativeBackend
from kvpass.kernels.plan import Plan
from kvpass.kernels.program import Program
from kvpass.kernels.torch_backend import TorchBackend
from kvpass.kernels.triton.target import obstacle as triton_obstacle


def choose_backend(wanted: str, device: torch.device) -> str:
    if device.type == "cpu" and wanted in ("auto", *native_backends()):
        return next(iter(native_backends()), "torch") if wanted == "auto" else wanted
    obstacle = None if wanted == "torch" else triton_obstacle(device)
    if wanted == "auto":
        return "torch" if obstacle else "triton"
    available = [*(native_backends() if device.type == "cpu" else ()), "torch", *["triton"] * (not obstacle)]
    if wanted not in available:
        where = "this CPU" if device.type == "cpu" else f"the device {device}"
        cause = obstacle if wanted == "triton" else _cpu_obstacle(wanted)
        why = f": {cause}" if cause else ""
        valid = ", ".join(map(repr, ["auto", *available]))
        raise KVPassError(f"backend={wanted!r} cannot run on {where}{why}. Valid values here: {valid}.")
    return wanted


def backend_for_a_model(wanted: str, device: torch.device) -> str:
    """Raises Unsupported for a GPU that has no kernels, where the original code beats the reference."""
    backend = choose_backend(wanted, device)
    if (wanted, backend) == ("auto", "torch") and device.type != "cpu":
        remedy = 'backend="torch" reuses prefixes there, but decodes more slowly.'
        raise Unsupported(why_no_kernels(device), remedy=remedy)
    return backend


def offered_backends() -> str:
    """For a message about a name that is no backend's, before any device is known."""
    on_cpu = ", ".join(map(repr, ["auto", *native_backends(), "torch"]))
    return f"{on_cpu} on this CPU, and 'triton' on a GPU"


def _cpu_obstacle(backend: str) -> str | None:
    """That of its plainest variant."""
    obstacles = (status.obstacle for status in variant_statuses() if backend_of(status.name) == backend)
    return next(obstacles, extension.OBSTACLE)


def why_no_kernels(device: torch.device) -> str:
    """For a device on which "auto" chooses the torch backend."""
    return (extension.OBSTACLE if device.type == "cpu" else triton_obstacle(device)) or ""


def make_backend(name: str, plan: Plan, device: torch.device, faults: Faults) -> Backend:
    if name == "torch":
        return TorchBackend(plan, device, faults)
    return NativeBackend(name, plan, make_program(name, device, True, faults), faults)


def make_program(name: str, device: torch.device, repeats: bool, faults: Faults) -> Program:
    """`repeats` says that the same instructions will run on the same tensors again and again."""
    if name != "triton":
        return CpuProgram(native_backends()[name])
    from kvpass.kernels.triton.program import TritonProgram  # Triton is optional

    return TritonProgram(device, repeats, faults)
