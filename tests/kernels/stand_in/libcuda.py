"""A `libcuda.so.1` that computes nothing, and checks each call as the driver of some GPU would."""

import ctypes
import re
import struct
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import triton

# What one program may use, from the table of compute capabilities in CUDA's programming guide.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
GRID, REGISTERS, THREADS, SHARED_WITHOUT_OPT_IN = (2**31 - 1, 65535, 65535), 65536, 1024, 48 << 10
NVIDIA = Path(triton.__file__).parent / "backends/nvidia"
_OURS = Path(__file__).parents[3] / "kvpass/kernels/triton/cuda_graph.py"
_INVALID_VALUE = 1


class Config(ctypes.Structure):
    """CUlaunchConfig. An attribute takes 72 bytes, and begins with its number."""

    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint), ("stream", c_uint64)),
        *(("attributes", POINTER(c_int * 18)), ("count", c_uint)),
    )


class Function(NamedTuple):
    """What a cubin says of its kernel."""

    capability: int
    registers: int
    threads: int
    parameter_sizes: list[int]


class Launched(NamedTuple):
    function: Function
    grid: tuple[int, ...]
    shared: int
    parameters: list[bytes]
    is_dependent: bool


def listing(cubin, part):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, part, file.name], text=True)


def function_in(image):
    header = ctypes.string_at(image, 64)
    programs, sections, _, _, program_size, program_count, section_size, section_count = struct.unpack_from(
        "<QQIHHHHH", header, 32
    )
    size = max(programs + program_size * program_count, sections + section_size * section_count)
    text = listing(ctypes.string_at(image, size), "-elf")
    sizes = dict(re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", text))
    return Function(
        int(re.search(r"sm=(\d+)", text)[1]),
        int(re.search(r"register count: (\d+)", text)[1]),
        int(re.search(r"EIATTR_REQNTID\s+Format:\s+\w+\s+Value:\s+(\w+)", text)[1], 16),
        [int(sizes[hex(ordinal)], 16) for ordinal in range(len(sizes))],
    )


def _put(address, value, kind=c_int):
    kind.from_address(address).value = value


class Driver:
    """Each method is the function of its name. All others succeed. A failed assert is an error."""

    def __init__(self, capability, folder):
        self.capability, self.launches, self.graphs, self.replays, self.errors = capability, [], [], 0, []
        self._functions, self._opted_in, self._recording = [], {}, None
        sources = "".join(path.read_text() for path in (NVIDIA / "driver.c", NVIDIA / "driver.py", _OURS))
        names = sorted(set(re.findall(r"\bcu[A-Z]\w+", sources)))
        lines = ["int (*handler)(const char*, long, long, long, long);"] + [
            f'int {name}(long a, long b, long c, long d) {{ return handler("{name}", a, b, c, d); }}'
            for name in names
        ]
        path = folder / "libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        self._handler = ctypes.CFUNCTYPE(c_int, c_char_p, *[c_uint64] * 4)(self._handle)
        self._message = ctypes.create_string_buffer(1000)
        # Once it is loaded, all who ask for that name get it.
        c_void_p.in_dll(ctypes.CDLL(path), "handler").value = ctypes.cast(self._handler, c_void_p).value
        triton.knobs.nvidia.libcuda_path = str(folder)

    def _handle(self, name, *arguments):
        try:
            getattr(self, name.decode(), lambda *_: None)(*arguments)
        except Exception as error:
            self.errors.append(f"{name.decode()}: {error!r}")
            return _INVALID_VALUE
        return 0

    def cuGetErrorString(self, _, text, *rest):
        self._message.value = self.errors[-1].encode()[:500]
        _put(text, ctypes.addressof(self._message), c_void_p)

    cuGetErrorName = cuGetErrorString

    def cuCtxGetCurrent(self, context, *_):
        _put(context, 1, c_void_p)

    def cuDeviceGetAttribute(self, value, attribute, *_):
        shared = SHARED_BYTES[self.capability]
        _put(value, {10: 32, 12: REGISTERS, 81: shared + 1024, 97: shared}.get(c_int(attribute).value, 1))

    def cuPointerGetAttribute(self, value, _, address, *rest):
        _put(value, address, c_uint64)

    def cuModuleLoadData(self, module, image, *_):
        assert self._recording is None, "a kernel is loaded while a graph is recorded"
        self._functions.append(function := function_in(image))
        assert function.capability == self.capability, f"the code is for sm_{function.capability}"
        _put(module, len(self._functions), c_void_p)

    def cuModuleGetFunction(self, function, module, *_):
        _put(function, module, c_void_p)

    def cuFuncGetAttribute(self, value, attribute, function, _):
        registers = self._functions[function - 1].registers
        # A warp's registers are handed out 256 at a time.
        most_threads = min(THREADS, REGISTERS // (-(-registers // 8) * 256) * 32)
        _put(value, {0: most_threads, 4: registers}.get(c_int(attribute).value, 0))

    def cuFuncSetAttribute(self, function, attribute, value, _):
        assert c_int(attribute).value == 8 and c_int(value).value <= SHARED_BYTES[self.capability]
        self._opted_in[function] = c_int(value).value

    def cuLaunchKernelEx(self, address, number, parameters, _):
        config, function = Config.from_address(address), self._functions[number - 1]
        assert all(0 < size <= most for size, most in zip(config.grid, GRID, strict=True)), list(config.grid)
        assert list(config.block) == [function.threads, 1, 1], "the block is not the one compiled for"
        assert function.threads <= THREADS and function.threads * function.registers <= REGISTERS
        assert config.shared <= self._opted_in.get(number, SHARED_WITHOUT_OPT_IN), "too much shared memory"
        attributes = [config.attributes[index][0] for index in range(config.count)]
        assert attributes in ([], [6] * (self.capability >= 90)), "dependent launch begins with sm_90"
        assert config.stream == (self._recording or 0), "a launch is on another stream"
        addresses = (c_void_p * len(function.parameter_sizes)).from_address(parameters)
        values = list(map(ctypes.string_at, addresses, function.parameter_sizes))
        launched = Launched(function, tuple(config.grid), config.shared, values, bool(attributes))
        self.launches.append(launched)
        if self._recording:
            self.graphs[-1].append(launched)

    def cuStreamCreate(self, stream, *_):
        _put(stream, 7, c_void_p)

    def cuStreamBeginCapture_v2(self, stream, *_):
        assert stream and self._recording is None, "the default stream cannot be recorded"
        self._recording = stream
        self.graphs.append([])

    def cuStreamEndCapture(self, stream, graph, *_):
        assert stream == self._recording
        self._recording = None
        _put(graph, len(self.graphs), c_void_p)

    def cuGraphInstantiateWithFlags(self, executable, graph, *_):
        _put(executable, graph, c_void_p)

    def cuGraphLaunch(self, executable, *_):
        assert self.graphs[executable - 1] and self._recording is None
        self.replays += 1
