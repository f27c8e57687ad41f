"""Chooses the borrowed tokens that are computed again. Plain arrays, by position."""

import os
from collections.abc import Callable, Sequence

import numpy as np

DEFAULT_SHARE = 0.1
# The first tokens after a seam read most of what now stands before them.
SEAM_TOKENS = 16


def choose(
    runs: Sequence[range], seams: Sequence[int], share: float, deviations: Callable[[], np.ndarray]
) -> np.ndarray:
    """That share of the runs' positions: those just after a seam, and then those that deviate most.

    `deviations` gives a number for each position of the runs, and is called only if it is needed.
    """
    positions = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    count = round(share * len(positions))
    depths = np.concatenate(
        [np.arange(run.start, run.stop) - seam for run, seam in zip(runs, seams, strict=True)]
    )
    at_seam = depths < int(os.environ.get("SEAM", SEAM_TOKENS))
    if count <= at_seam.sum():
        return positions[np.argsort(depths, kind="stable")[:count]]
    return positions[np.argsort(np.where(at_seam, -np.inf, -deviations()), kind="stable")[:count]]
