"""From the options and the launcher's environment to this process's part in a job."""

import math
import os
from contextlib import suppress

import psutil
import torch
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.options import Options
from kvpass.runtime.parallel.process_group import launched_ranks
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.runtime.parallel.sharding import check_heads
from kvpass.system.cgroups import cpu_quota
from kvpass.weights.dispatched import is_dispatched
from kvpass.weights.packed_tensor import format_of
from kvpass.weights.read_only import unpacked

# As torchrun and accelerate, Open MPI, Intel MPI and MVAPICH name the processes on one machine.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)


def ranks_for(options: Options) -> Ranks:
    """Those that run one model together."""
    return ALONE if options.parallel is None else launched_ranks()


def keeps_weights_in_files(options: Options) -> bool:
    """Whether the model's matrices leave memory, and the engine reads what it needs of them."""
    return options.weight_memory is not None or ranks_for(options).count > 1


def check_shardable(model: PreTrainedModel, ranks: Ranks) -> None:
    """Before any packing and compiling."""
    if ranks.count == 1:
        return
    if is_dispatched(model):
        raise KVPassError(
            'parallel="tensor" cannot shard a model that a device_map has spread or offloaded. '
            "Load it with no device_map, and give weight_memory if a rank's share does not fit."
        )
    config = model.config.get_text_config()
    # A config whose layers differ raises when it is asked. Sharding checks each layer anyway.
    if getattr(config, "is_heterogeneous", False):
        return
    if isinstance(heads := getattr(config, "num_attention_heads", None), int):
        kv_heads = getattr(config, "num_key_value_heads", None)
        check_heads(heads, kv_heads if isinstance(kv_heads, int) else heads, ranks.count)


def sample_of_weights(model: PreTrainedModel) -> list[list[float]]:
    """To tell checkpoints apart. Not of quantised ones, as ranks with different CPUs may round otherwise."""
    plain = (p.detach() for p in model.parameters() if p.dim() and format_of(p) is None)
    return [unpacked(parameter[:1]).flatten()[:16].tolist() for parameter in plain]


def share_cores() -> None:
    """Lowers torch's thread count to this rank's share, as spinning threads must not take turns."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    if (ranks := next((int(count) for count in counts if count.isdecimal()), 1)) < 2:
        return
    own = launchers = logical = os.cpu_count() or 1
    # A launcher may have given each rank cores of its own. Not every system can tell.
    with suppress(AttributeError, OSError):
        own = launchers = len(os.sched_getaffinity(0))
        launchers = len(os.sched_getaffinity(os.getppid()))
    cores = max(1, min(own, launchers // ranks) * (psutil.cpu_count(logical=False) or logical) // logical)
    cores = math.ceil(min(cores, cpu_quota() / ranks))
    if torch.get_num_threads() > cores:
        torch.set_num_threads(cores)
