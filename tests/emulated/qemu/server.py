"""Runs in the emulated Python, which has only its standard library, and does what proxy.py asks of `_native`.

Its arguments are the module's folder and the descriptor of the file that mirrors the tensors.
"""

import ctypes
import functools
import importlib
import itertools
import json
import mmap
import operator
import sys

FOLDER, MIRROR = sys.argv[1], int(sys.argv[2])
WINDOW_BYTES = 1 << 28
OPERATIONS = {
    "getattr": getattr,
    "getitem": operator.getitem,
    "call": lambda function, args, keywords: function(*args, **dict(keywords)),
}


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


CPU, CAPSULE_NAME = (1, 0), b"dltensor"
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
sys.path.insert(0, FOLDER)
objects, numbers = {0: importlib.import_module("_native")}, itertools.count(1)
descriptions = []  # native code may read one for as long as it holds the tensor


@functools.cache
def windows(first, last):
    length = (last + 1 - first) * WINDOW_BYTES
    return ctypes.c_char.from_buffer(mmap.mmap(MIRROR, length, offset=first * WINDOW_BYTES))


def capsule(address, size, code, bits, shape, strides):
    mapped = windows(address // WINDOW_BYTES, (address + size) // WINDOW_BYTES)
    data, sizes = ctypes.addressof(mapped) + address % WINDOW_BYTES, ctypes.c_int64 * len(shape)
    descriptions.append(DLManagedTensor(data, CPU, len(shape), code, bits, 1, sizes(*shape), sizes(*strides)))
    return new_capsule(ctypes.addressof(descriptions[-1]), CAPSULE_NAME, None)


def decode(tagged):
    return objects[tagged["object"]] if "object" in tagged else capsule(**tagged)


def encode(value):
    objects[number := next(numbers)] = value
    return {"object": number}


decoder, encoder = json.JSONDecoder(object_hook=decode), json.JSONEncoder(default=encode)
for line in sys.stdin:
    forgotten, operation, *operands = decoder.decode(line)
    for number in forgotten:
        del objects[number]
    try:
        reply = [None, OPERATIONS[operation](*operands)]
    except Exception as error:
        reply = [type(error).__name__, str(error)]
    print(encoder.encode(reply), flush=True)
