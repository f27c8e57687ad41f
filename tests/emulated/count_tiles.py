"""Counts the tile instructions in one layer of SmolLM2, against the fewest that its shapes allow."""

import torch

from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.weights.rounding import FORMATS

from emulated_tiles import take_counts
from ops import Sequences, plain_step, random_matrix, run

# The width, the MLP's width, and the heads of queries and of keys.
MODELS = {"135M": (576, 1536, 9, 3), "360M": (960, 2560, 15, 5), "1.7B": (2048, 8192, 32, 32)}
HEAD, PROMPT = 64, 512
SIDE, BF16_DEPTH, BYTE_DEPTH = 16, 32, 64


def count_linears(shapes, tokens, form):
    """Returns the fewest multiplies: each has a full tile of weights, and up to 16 tokens."""
    for rows, columns in shapes:
        weight = (
            random_matrix(form, rows, columns) if form else torch.zeros(rows, columns, dtype=torch.bfloat16)
        )
        given = {"x": torch.zeros(tokens, columns), "weights": [weight], "round_inputs": True}
        run("amx", "linear", rows, plain_step(tokens), 2, **given)
    weights = sum(rows * columns for rows, columns in shapes)
    return weights // (SIDE * (BYTE_DEPTH if form else BF16_DEPTH)) * -(-tokens // SIDE)


def count_attention(group):
    """Of one KV head. A query's own block of values is left to the vectors."""
    sequences = Sequences([PROMPT], 1, group, HEAD, HEAD, torch.bfloat16, rotary=False)
    sequences.natively("amx", [range(PROMPT)], sequences.empty_pool(), 2, scale=1.0, round_inputs=True)
    pairs = sum(position + 1 + position // BLOCK_SIZE * BLOCK_SIZE for position in range(PROMPT))
    return group * pairs * HEAD / (SIDE * SIDE * BF16_DEPTH)


def show(model, work, tokens, fewest):
    loads, stores, multiplies = take_counts()
    ratios = multiplies / fewest, loads / multiplies, stores / multiplies
    print(
        f"| {model} | {work} | {tokens} | {multiplies:,} | {' | '.join(f'{x:.2f}' for x in ratios)} |",
        flush=True,
    )


def main():
    print("| model | work | tokens | multiplies | of the fewest | loads for each | stores for each |")
    print("|---" * 7 + "|")
    assert "amx" in native_backends()
    take_counts()  # those of the trial
    for model, (width, inner, heads, kv_heads) in MODELS.items():
        shapes = [(width + 2 * kv_heads * HEAD, width), (width, width), *[(inner, width)] * 2, (width, inner)]
        for work, tokens in [("bf16", 1), ("bf16", 16), ("bf16", PROMPT), ("int8", PROMPT)]:
            form = FORMATS["int8"][0] if work == "int8" else None
            show(model, f"{work} linears", tokens, count_linears(shapes, tokens, form))
        show(model, "attention, one KV head", PROMPT, count_attention(heads // kv_heads))


if __name__ == "__main__":
    main()
