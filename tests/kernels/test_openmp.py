import threading
from concurrent.futures import ThreadPoolExecutor

import kvpass.kernels.cpu._native as native
import psutil
import pytest
import torch


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP pool to share")
def test_the_kernels_run_on_the_threads_that_torch_has_started():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    def watch():
        seen = set()
        while not is_over.wait(0.005):
            seen |= thread_ids()
        return seen

    torch.set_num_threads(3)
    torch.ones(1 << 20).exp()
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as watcher:
        seen = watcher.submit(watch)
        before = thread_ids()
        for _ in range(3):
            native.Latch().wait(3)
        is_over.set()
    assert seen.result() and seen.result() <= before
