"""Stands in for a `_native` that runs in another process. It knows none of that module's names.

Calls travel as lines of JSON. A tensor is mirrored in a sparse file, at the offset that is its address here,
so tensors that overlap here also overlap there.
"""

import builtins
import ctypes
import json
import os
import subprocess
from pathlib import Path

import torch

_ADDRESSES = 1 << 48
_DLPACK_CODES = {torch.uint8: 1, torch.float16: 2, torch.float32: 2, torch.float64: 2, torch.bfloat16: 4}


class Server:
    """server.py in the interpreter that `python` starts, with the `_native` that is in `folder`."""

    def __init__(self, python, folder, environment):
        self._mirror = os.memfd_create("tensors")
        os.ftruncate(self._mirror, _ADDRESSES)
        self._process = subprocess.Popen(
            [*python, "-S", Path(__file__).with_name("server.py"), folder, str(self._mirror)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._mirror],
            env=os.environ | environment,
            text=True,
        )
        self.forgotten = []
        self.native = Remote(self, 0, {})

    def close(self):
        self._process.communicate()
        os.close(self._mirror)

    def ask(self, operation, *operands, held):
        """The operands' tensors join `held`, which is copied there before a call, and back after it."""
        forgotten, self.forgotten = self.forgotten, []
        request = json.dumps([forgotten, operation, *operands], default=lambda value: _encode(value, held))
        spans = [
            (ctypes.c_char * size).from_address(address) for address, size in held if operation == "call"
        ]
        for span in spans:
            os.pwrite(self._mirror, span, ctypes.addressof(span))
        print(request, file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError(f"The emulated process ended with {self._process.wait()}. -4 means SIGILL.")
        for span in spans:
            os.preadv(self._mirror, [span], ctypes.addressof(span))

        # A method shares its object's tensors, and what a call makes starts with none.
        shared = held if operation == "getattr" else {}
        error, result = json.loads(reply, object_hook=lambda tagged: Remote(self, tagged["object"], shared))
        if error:
            raise getattr(builtins, error, RuntimeError)(result)
        return result


class Remote:
    """An object of the server's."""

    def __init__(self, server, number, held):
        self._server, self._number, self._held = server, number, held

    def __getattr__(self, name):
        return self._server.ask("getattr", self, name, held=self._held)

    def __getitem__(self, key):
        return self._server.ask("getitem", self, key, held=self._held)

    def __call__(self, *args, **keywords):
        return self._server.ask("call", self, args, list(keywords.items()), held=self._held)

    def __del__(self):
        self._server.forgotten.append(self._number)


def _encode(value, held):
    if isinstance(value, Remote):
        return {"object": value._number}
    tensor = torch.from_dlpack(value)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    address, size = tensor.data_ptr(), (last + 1) * tensor.itemsize if tensor.numel() else 0
    held[address, size] = tensor
    return {
        "address": address,
        "size": size,
        "code": _DLPACK_CODES.get(tensor.dtype, 0),
        "bits": 8 * tensor.itemsize,
        "shape": tensor.shape,
        "strides": tensor.stride(),
    }
