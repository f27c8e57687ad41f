import torch

from cases import rows


def mixer(*shape, **arguments):
    return shape[0] * shape[2], {"shape": list(shape), "state": torch.empty(2, *shape), **arguments}


def cases():
    x, keys, few = rows(2048), rows(1024), rows(16)
    yield "causal_conv", *mixer(1, 4, 2048, x=x, weight=torch.empty(4, 2048), bias=x[0], activation="silu")
    yield "delta_rule", *mixer(16, 128, 128, q=keys, k=keys, v=x, gate=few, beta=few)
    yield "selective_scan", *mixer(16, 256, 128, x=x, dt=few, a=few[:1], b=keys, c=keys, skip=x[0])
    yield "selective_scan", *mixer(1, 16, 2048, x=x, dt=x, a=x[:16], b=few, c=few)
    yield "store_rows", 0, {"sources": [x, few], "log": rows(2064)}
