import torch

from cases import rows
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE


def attention(size, dtype, bits=0, value_size=None, **scoring):
    value_size = value_size or size
    pools = {
        "keys": torch.empty(32, 2, size, BLOCK_SIZE, dtype=dtype),
        "values": torch.empty(32, 2, BLOCK_SIZE, value_size, dtype=dtype),
    }
    rotation = {"cos": rows(size), "sin": rows(size), "first": [*range(size)], "second": [*range(size)]}
    yield "store_kv", 0, {"k": rows(2 * size), "v": rows(2 * value_size), **pools, **rotation}
    if bits:
        record = SealedFormat(bits, size, value_size).record_bytes
        pools |= {"sealed": torch.empty(32, 2, record, dtype=torch.uint8), "bits": bits}
        yield "seal_kv", 0, pools
    yield "attend", 8 * value_size, {"q": rows(8 * size), "scale": 0.1, **pools, **rotation, **scoring}


def cases():
    bf16 = torch.bfloat16
    yield from attention(128, bf16, window=1000, softcap=30.0)
    yield from attention(64, bf16, bits=4, window=100, chunked=True, slopes=rows(8), sinks=rows(8))
    yield from attention(16, bf16, bits=3)
    yield from attention(256, torch.float32, bias=rows(2048))
    yield from attention(256, torch.float16)
    yield from attention(64, bf16, value_size=512, value_q=rows(8 * 512))
    stack = torch.empty(4 * 64, 128, dtype=bf16)
    yield "head_linear", 4 * 64, {"x": rows(4 * 128), "weights": [stack], "chosen": rows(4), "experts": 4}
