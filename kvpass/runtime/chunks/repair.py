"""Chooses the borrowed tokens to compute again: those after a seam, and those that the reply will read."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from kvpass.runtime.queries import Queries

DEFAULT_SHARE = 0.15
# The first tokens after a seam read most of what now stands before them.
SEAM_TOKENS = 8
# What is read is seen from the prompt's last tokens, and far better from a guess at the reply's first ones.
PROMPT_QUERIES, REPLY_QUERIES = 32, 8
PROMPT_WEIGHT = 0.25
# Earlier layers read mostly by distance, and their KV is hardly off.
FIRST_LAYERS_SHARE = 3 / 8


def choose(runs: Sequence[range], share: float, interest: Callable[[], np.ndarray]) -> np.ndarray:
    """That share of the runs' positions. `interest` is by position, and is called only if it is needed."""
    positions = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    depths = np.concatenate([np.arange(len(run)) for run in runs])
    count, at_seam = round(share * len(positions)), depths < SEAM_TOKENS
    order = depths if count <= at_seam.sum() else np.where(at_seam, -np.inf, -interest()[positions])
    return positions[np.argsort(order, kind="stable")[:count]]


def interest_of(
    queries: Queries,  # of the last positions
    keys: Tensor,  # [kv_heads, length, size]
    weights: Tensor,  # [queries]
) -> Tensor:
    """One layer's, in each position.

    Shares of attention are squared, so that a head which picks out a few tokens outweighs many that skim all.
    """
    return weights.to(keys.device) @ queries.shares_of(keys).square_().sum((0, 1))
