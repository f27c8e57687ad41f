from concurrent.futures import Future, wait

import torch

from kvpass.kernels.cpu.extension import native


def sleep_until_done(future: Future[None]) -> None:
    """With the kernels' threads, which would spin and take the cores from whatever is to finish."""
    if native is None:
        wait([future])
        return
    latch = native.Latch()
    future.add_done_callback(lambda _: latch.open())
    while not future.done():
        latch.wait(torch.get_num_threads())
