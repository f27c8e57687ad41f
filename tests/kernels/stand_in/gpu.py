"""A GPU that is not there. Its memory is the CPU's, and its driver the stand-in."""

import contextlib
import re
import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from libcuda import SHARED_BYTES, Driver, listing
from triton.backends.nvidia.driver import CudaDriver

from kvpass.kernels.triton import trial
from kvpass.kernels.triton.launch import Launch


class AbsentGpu:
    """It patches torch and kvpass for the rest of the process."""

    def __init__(self, capability):
        self._folder = tempfile.TemporaryDirectory()
        self.driver = Driver(capability, Path(self._folder.name))
        self.kernels, self.tried = {}, set()  # by hash
        self._patch_torch(capability)
        triton.runtime.driver.set_active(active := CudaDriver())
        active.get_current_stream = lambda device: torch.cuda.current_stream().cuda_stream

        run = Launch.run
        Launch.run = lambda launch, target: (run(launch, target), self._check(launch, target))
        trial.passes = self._launch_trial

    def _patch_torch(self, capability):
        major, minor = divmod(capability, 10)
        streams = [SimpleNamespace(cuda_stream=0, synchronize=lambda: None)]

        @contextlib.contextmanager
        def on(stream):
            streams.append(stream)
            try:
                yield
            finally:
                streams.pop()

        properties = SimpleNamespace(
            major=major, minor=minor, shared_memory_per_block_optin=SHARED_BYTES[capability]
        )
        vars(torch.cuda).update(
            current_device=lambda: 0,
            device=lambda device: contextlib.nullcontext(),
            get_device_properties=lambda device: properties,
            get_device_capability=lambda device: (major, minor),
            get_device_name=lambda device: f"a stand-in for sm_{capability}",
            current_stream=lambda device=None: streams[-1],
            stream=on,
            ExternalStream=lambda handle: SimpleNamespace(cuda_stream=handle),
        )

    def _launch_trial(self, cases, target, device):
        for case in cases:
            for launch in trial.launches_of(case, target, device):
                self.tried.add(launch.variant(target))
                launch.run(target)
        return True

    def _check(self, launch, target):
        """That the driver got the launch's own grid and arguments."""
        launched, compiled = self.driver.launches[-1], launch.compiled(target)
        assert launched.grid == (*launch.grid, 1, 1)[:3] and launched.is_dependent == target.overlaps
        expected = [
            value
            for parameter, argument in zip(launch.kernel.params, launch.arguments, strict=False)
            if not parameter.is_constexpr
            for value in _passed(argument, not parameter.do_not_specialize)
        ]
        # Triton adds two addresses of scratch memory.
        assert launched.parameters == [*expected, bytes(8), bytes(8)], compiled.name
        if compiled.hash not in self.kernels:
            self.kernels[compiled.hash] = _facts_of(launch, compiled, launched)


def _passed(argument, is_specialised):
    if isinstance(argument, tuple):
        return [value for member in argument for value in _passed(member, is_specialised)]
    if isinstance(argument, torch.Tensor):
        return [struct.pack("<Q", argument.data_ptr())]
    if argument is None or (is_specialised and type(argument) is int and argument == 1):
        return []
    return [struct.pack("<f" if type(argument) is float else "<i" if argument < 2**31 else "<q", argument)]


def _facts_of(launch, compiled, launched):
    written = len(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)", compiled.asm["ptx"]))
    if "mma.sync" in compiled.asm["ptx"]:
        # Of parts that are multiplied at once only the diagonal is read, and a warp's tiles can lie off it.
        written //= max(getattr(argument, "together", 1) for argument in launch.arguments)
    # One that writes to no register is what the assembler leaves of a product that it has dropped.
    kept = written and len(re.findall(r"\bHG?MMA\S* R\d", listing(compiled.asm["cubin"], "-sass")))
    facts = {"shared": launched.shared, "registers": launched.function.registers}
    return {"kernel": compiled.name, "products": written, "products_kept": kept, **facts}
