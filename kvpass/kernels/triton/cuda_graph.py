"""CUDA graphs through the driver.

torch's own take over its random generator while they record, so that sampling in another thread raises.
They also manage allocations, and these launches make none.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import cache

import torch

from kvpass.system import forks

_NON_BLOCKING, _RELAXED = 1, 2
_recording = forks.new_lock()


class DriverError(RuntimeError):
    pass


class CudaGraph:
    """Its device must be the current one, here and in `launch`."""

    def __init__(self, launch_kernels: Callable[[], None]) -> None:
        stream, graph = _stream(torch.cuda.current_device()), ctypes.c_void_p()
        self._executable = ctypes.c_void_p()
        with _recording, torch.cuda.stream(torch.cuda.ExternalStream(stream.value or 0)):
            _call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                launch_kernels()
            finally:
                _call("cuStreamEndCapture", stream, ctypes.byref(graph))
        try:
            _call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        finally:
            _call("cuGraphDestroy", graph)
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._executable).atexit = False

    def launch(self) -> None:
        _call("cuGraphLaunch", self._executable, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))


def driver_version() -> int:
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return version.value


@cache
def _stream(device: int) -> ctypes.c_void_p:
    """Not from torch's pool, whose streams others may be using."""
    stream = ctypes.c_void_p()
    _call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    return stream


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise DriverError(f"{function} failed with {(name.value or b'an unknown error').decode()}")
