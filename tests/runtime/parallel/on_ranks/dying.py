"""A job whose second rank stops in the way that the argument names. The first prints its errors."""

import os
import signal
import sys

import torch

import kvpass
from kvpass.runtime.parallel.process_group import GroupRanks

import tiny

sums, summed = [], GroupRanks.summed


def stopping(ranks, tensor):
    sums.append(1)
    if ranks.rank and len(sums) == 22:
        if sys.argv[1] == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyboardInterrupt
    return summed(ranks, tensor)


GroupRanks.summed = stopping
torch.set_num_threads(1)
model = kvpass.optimize(tiny.model(), parallel="tensor")
for _ in range(2):
    try:
        model.generate(**tiny.prompts(9), max_new_tokens=20)
    except kvpass.KVPassError as error:
        print(error, flush=True)
    except KeyboardInterrupt:
        sys.stdin.read()  # it lives on, and says nothing more
