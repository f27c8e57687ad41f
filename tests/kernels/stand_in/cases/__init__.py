"""Cases for every kernel, by family: each op, the width of its result, and its arguments."""

import torch

WIDTH, ROWS = 2048, 512


def rows(width, dtype=torch.float32):
    return torch.empty(ROWS, width, dtype=dtype)
