import threading

import torch

from kvpass.weights import threads


def test_no_more_threads_start_than_there_are_usable_cpus(monkeypatch):
    monkeypatch.setattr(threads, "usable_cpus", lambda: 1)
    torch.set_num_threads(4)
    assert set(threads.on_threads(lambda _: threading.get_ident(), range(8))) == {threading.get_ident()}
