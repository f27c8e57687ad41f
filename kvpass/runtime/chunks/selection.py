"""Which borrowed tokens to compute again, and how many. All arrays are by position, or hold positions."""

from collections.abc import Sequence

import numpy as np

# The first tokens after a seam read most of what now stands before them.
SEAM_TOKENS = 8
# A reply reads on from what the question has found, so a token shares its worth with those around it.
_SPAN = np.concatenate([np.linspace(0, 0.5, 4)[1:-1], [1], np.linspace(0.5, 0, 7)[1:-1]])
_SPAN_BEFORE = 2
# Only so many tokens stand out as attention sinks, which say nothing about their neighbours.
_SINKS = 30
# Deviation is estimated for pieces of up to this many tokens. The prompt's mean counts as so many samples.
_PIECE_TOKENS, _PRIOR_SAMPLES = 512, 1
# Samples are computed from stale KV too, and so show only a part of the deviation.
_SHARE_PER_DEVIATION, _MIN_SHARE = 1.6, 0.1
# Below this deviation, harm falls with its square.
_SMALL_DEVIATION = 0.2


def by_depth(runs: Sequence[range]) -> np.ndarray:
    """The runs' positions, from the seams inwards."""
    positions = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    return positions[np.argsort(np.concatenate([np.arange(len(run)) for run in runs]), kind="stable")]


def seams_of(runs: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.array(run[:SEAM_TOKENS]) for run in runs])


def worth_of(interest: np.ndarray) -> np.ndarray:
    """From the sum of squared attention weights, which is 0 for a token that is not borrowed."""
    weights = np.sqrt(np.nan_to_num(interest))
    ceiling = np.sort(weights)[-min(_SINKS, len(weights))] or np.inf
    return np.convolve(np.minimum(weights, ceiling), _SPAN)[_SPAN_BEFORE:][: len(weights)]


def deviation_of(runs: Sequence[range], length: int, samples: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The relative error of borrowed values, from its square at the positions `samples`."""
    deviation, errors = np.zeros(length), np.nan_to_num(errors, nan=1, posinf=1)
    prior = errors.mean() if len(errors) else 1
    for run in runs:
        for piece in np.array_split(np.array(run), -(-len(run) // _PIECE_TOKENS)):
            own = errors[(piece[0] <= samples) & (samples <= piece[-1])]
            deviation[piece] = np.sqrt((own.sum() + _PRIOR_SAMPLES * prior) / (len(own) + _PRIOR_SAMPLES))
    return deviation


def share_for(deviation: np.ndarray) -> float:
    """Of the borrowed tokens, whose deviations these are. Documents that look alike deviate most."""
    mean = float(deviation.mean())
    return max(_MIN_SHARE, _SHARE_PER_DEVIATION * mean * min(1, mean / _SMALL_DEVIATION))


def best(worth: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    return among[np.argsort(-worth[among], kind="stable")[: max(0, count)]]
