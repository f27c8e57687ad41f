"""What each way to shrink KV costs in KL divergence, perplexity and recall: `make bench-compression`."""

import argparse
import dataclasses
import functools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import kvpass
from benchmarks import llama_cpp
from benchmarks.arguments import Parser, count
from benchmarks.prompts import read_text
from benchmarks.tables import median_and_range, median_ratio, print_header
from kvpass.kernels.faults import Faults
from kvpass.kernels.sealed import BITS
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.quality.metrics import Metrics
from kvpass.runtime.cache.compact import basis_file
from kvpass.runtime.cache.compact.channels import Channels
from kvpass.runtime.cache.compact.codec import Codec
from kvpass.runtime.cache.compact.fitting import RATIO, Fit
from kvpass.runtime.cache.compact.sampling import sample_kv
from kvpass.runtime.cache.index import Place
from kvpass.runtime.cache.numerics import kernels_of
from kvpass.runtime.cache.tiers.fingerprint import Fingerprint
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.system.sizes import format_size

# As in llama-perplexity, a window's second half is scored. Compact KV is restored anew before each of these.
_WINDOW, _SCORED = 1024, (range(512, 768), range(768, 1023))
_LONG = 2048
_THINGS = [
    "barn",
    "bridge",
    "cellar",
    "chapel",
    "garden",
    "harbour",
    "library",
    "mill",
    "orchard",
    "stable",
    "tower",
    "workshop",
]


class Trial(NamedTuple):
    tokens: list[int]
    scored: tuple[range, ...]
    answers: tuple[range, ...] = ()  # where the planted facts are said again


@dataclasses.dataclass
class Result:
    family: str
    setting: str
    smaller_by: float = 0.0
    divergence: float = 0.0
    perplexity_change: float = 0.0
    recall: str = ""

    def __str__(self) -> str:
        figures = f"{self.smaller_by:.1f}x | {self.divergence:.4f} | {self.perplexity_change:+.2%}"
        return f"| {self.family} {self.setting} | {figures} | {self.recall} |"


def main() -> None:
    parser = Parser(__doc__, rounds=5)
    parser.add_argument("--text", type=Path, help="a text file, in place of Python's language reference")
    parser.add_argument("--windows", type=count, default=8, help=f"of {_WINDOW} tokens, from the start")
    parser.add_argument("--documents", type=count, default=3, help=f"with {len(_THINGS)} planted facts each")
    parser.add_argument("--ratios", type=float, nargs="*", default=[5, 8, RATIO, 18, 26], help="to fit for")
    parser.add_argument("--hadamard", type=float, nargs="*", default=[5, 8, RATIO], help="the same for that")
    parser.add_argument("--formats", nargs="*", choices=BITS, default=list(BITS))
    parser.add_argument(
        "--llama-cpp", nargs="*", default=["q8_0", "q5_0", "q4_1", "q4_0"], help="cache types"
    )
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--only-restore", action="store_true", help="time a restore, and nothing else")
    args = parser.start()
    text = read_text(args.text)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, verbose=False)["input_ids"]
    if len(ids) < args.windows * _WINDOW + args.documents * _LONG:
        parser.error(f"the text's {len(ids)} tokens do not make that many windows and documents")
    starts = range(0, args.windows * _WINDOW, _WINDOW)
    trials = [Trial(ids[start : start + _WINDOW], _SCORED) for start in starts]
    trials += [_with_facts(tokenizer, ids[starts.stop + n * _LONG :], n) for n in range(args.documents)]

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    results = []
    for result in () if args.only_restore else _results(model, trials, text, args):
        if not results:
            print_header("KV", "smaller by", "KL", "perplexity", "facts recalled")
        print(result, flush=True)
        results.append(result)
    _time_a_restore(model, ids[: _LONG + 1], args.rounds)
    if args.plot and results:
        _plot(results[1:], args.model, args.plot)


def _with_facts(tokenizer: PreTrainedTokenizerBase, prose: list[int], seed: int) -> Trial:
    """Facts spread through a long text, and then each again, in another order."""
    chance, share = random.Random(seed), _LONG // len(_THINGS)
    facts = [
        tokenizer([f"\nThe secret number of the {thing} is ", f"{chance.randrange(10**4, 10**5)}.\n"])[
            "input_ids"
        ]
        for thing in _THINGS
    ]
    tokens, answers = [], []
    for index, (lead, number) in enumerate(facts):
        tokens += [*prose[index * share : (index + 1) * share - len(lead + number) - 32], *lead, *number]
    tokens += prose[_LONG : 2 * _LONG - len(tokens)]
    start = len(tokens)
    for lead, number in chance.sample(facts, len(facts)):
        answers.append(range(len(tokens) + len(lead), len(tokens) + len(lead + number) - 2))
        tokens += lead + number
    return Trial(tokens, (range(start, len(tokens) - 1),), tuple(answers))


def _results(
    model: PreTrainedModel, trials: list[Trial], text: str, args: argparse.Namespace
) -> Iterator[Result]:
    engine = _engine(model)
    whole = engine.decoder.kv.bytes_per_token
    started, channels = time.perf_counter(), Channels(engine.decoder)
    sample = sample_kv(engine.decoder, channels)
    fits = {"compact": (Fit(sample), args.ratios)}
    basis = fits["compact"][0].basis()
    print(f"Fit: {time.perf_counter() - started:.0f} s. Basis: {format_size(basis.nbytes)}.\n")
    # It is the one that `optimize` would fit.
    basis_file.store(
        Fingerprint(engine.decoder.plan, kernels_of(engine.decoder), engine.decoder.tensors, Faults()).digest,
        basis,
    )
    if args.hadamard:
        fits["Hadamard bands"] = Fit(sample, _hadamard_bands), args.hadamard
    del sample

    truths = [_live(engine, trial) for trial in trials]
    judge = functools.partial(_judged, trials=trials, truths=truths)
    known = dict(zip(map(id, trials), truths, strict=True))
    yield judge(Result("16-bit", "", 1.0), lambda trial: known[id(trial)])
    for family, (fit, ratios) in fits.items():
        for ratio in ratios:
            codec, sizes = Codec(engine.decoder.kv, channels, fit.basis(ratio)), list[int]()
            result = judge(
                Result(family, f"for {ratio:g}x"), functools.partial(_restored, engine, codec, sizes)
            )
            yield dataclasses.replace(result, smaller_by=whole * BLOCK_SIZE * len(sizes) / sum(sizes))
    for kv in args.formats:
        engine = _engine(model, kv=kv, reuse="off")
        yield judge(
            Result("kv=", kv, whole / engine.decoder.kv.bytes_per_token), functools.partial(_live, engine)
        )
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "text").write_text(text, encoding="utf-8")
        peer = llama_cpp.Perplexity(args.model, Path(folder), args.windows, torch.get_num_threads(), _WINDOW)
        for kind in args.llama_cpp:
            found = peer.of("bf16", "-ctk", kind, "-ctv", kind, "-fa", "on")
            count, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
            change = found["perplexity"] / peer.of("bf16")["perplexity"] - 1
            yield Result("llama.cpp", kind, 2 * count / size, found["divergence"], change)


def _engine(model: PreTrainedModel, **options: object) -> Engine:
    return kvpass.optimize(model, **options).generate.current_engine()


def _hadamard_bands(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Mixes each 64 channels, in the place of fitted components. All else is as in the codec."""
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / 8
    matrix = torch.block_diag(*[matrix] * (len(centred) // 64), torch.eye(len(centred) % 64))
    return (matrix.T @ centred).square().mean(1), matrix


def _judged(
    result: Result, logits_of: Callable[[Trial], Tensor], trials: list[Trial], truths: list[Tensor]
) -> Result:
    metrics, recalled = Metrics(), []
    for trial, truth in zip(trials, truths, strict=True):
        logits, first = logits_of(trial), trial.scored[0].start + 1
        if not trial.answers:
            metrics += Metrics.of(logits, truth, torch.tensor(trial.tokens[first:]))
        is_right = logits.argmax(-1) == torch.tensor(trial.tokens[first:])
        recalled += [bool(is_right[run.start - first : run.stop - first].all()) for run in trial.answers]
    figures = metrics.summary()
    change = figures["perplexity"] / figures["baseline_perplexity"] - 1
    recall = f"{sum(recalled)} of {len(recalled)}"
    return dataclasses.replace(
        result, divergence=figures["divergence"], perplexity_change=change, recall=recall
    )


def _live(engine: Engine, trial: Trial) -> Tensor:
    """With reuse on, the KV stays in the cache for `_restored`."""
    return torch.cat(
        [_continued(engine, Request(trial.tokens[: run.start + 1]), trial, run) for run in trial.scored]
    )


def _restored(engine: Engine, codec: Codec, sizes: list[int], trial: Trial) -> Tensor:
    """Adds the sizes of the blocks' payloads to `sizes`."""
    with engine.exclusive() as cache:
        engine.lookup.attach(whole := Request(trial.tokens[: trial.scored[-1].start + 1]))
        payloads = [codec.encode(entry) for entry in cache.release(whole, keep=False)]
    sizes += [] if trial.answers else map(len, payloads)
    logits = []
    for run in trial.scored:
        request = Request(trial.tokens[: run.start + 1], shared_tokens=0)
        with engine.exclusive() as cache:
            cache.attach(request)
            cache.allocate(request, run.start)
            for index, packed in enumerate(codec.decode(payloads[: run.start // BLOCK_SIZE], Place(0, 0))):
                cache.storage.unpack(cache.blocks_of(request, index), False, BLOCK_SIZE, packed)
            cache.advance(request, run.start)
        logits.append(_continued(engine, request, trial, run))
    return torch.cat(logits)


def _continued(engine: Engine, request: Request, trial: Trial, run: range) -> Tensor:
    """The logits at these positions, for a request that ends with the first of them."""
    logits: list[Tensor] = []
    request.logits_from, request.on_logits = run.start, lambda _, part, __: logits.append(part.clone())
    with engine.serving([request]):
        engine.run([request])
        request.tokens += trial.tokens[run.start + 1 : run.stop]
        engine.run([request])
    return torch.cat(logits)


def _time_a_restore(model: PreTrainedModel, prompt: list[int], rounds: int) -> None:
    """Through the public interface, from the disk tier."""
    ids = torch.tensor([prompt])

    def first_token(salt: str) -> float:
        cache.flush()
        cache.clear(disk=False)
        started = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, cache_salt=salt)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        cache = kvpass.cache(kvpass.optimize(model, cache_codec="compact", cache_dir=folder))
        salts = list(map(str, range(rounds)))
        cold, restored = zip(*[(first_token(salt), first_token(salt)) for salt in salts], strict=True)
        ratio = len(salts) * _LONG * kvpass.report(model).kv_bytes_per_token / cache.stats().disk_bytes
        kvpass.restore(model)
    speed = f"{median_and_range(cold, 2)} s to recompute, {median_and_range(restored, 2)} s to restore"
    speed += f" ({median_ratio(cold, restored):.1f}x)"
    print(f"\n{_LONG} tokens: {ratio:.1f}x smaller on disk, in whole pages; {speed}.")


def _plot(results: list[Result], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kvpass"}
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for family in dict.fromkeys(result.family for result in results):
        own = [result for result in results if result.family == family]
        label = {"kv=": "kvpass, live KV", "compact": "kvpass, compact blocks"}.get(family, family)
        axes.loglog([r.smaller_by for r in own], [r.divergence for r in own], "o-", label=label)
        for result in own:
            name = {f"for {RATIO:g}x": "default" * (family == "compact")}.get(result.setting, result.setting)
            if not name.startswith("for "):
                point = result.smaller_by, result.divergence
                axes.annotate(name, point, (6, -8), textcoords="offset points", fontsize=8)
    ticks = [2, 3, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(title=title, xlabel="smaller than 16-bit KV by", ylabel="KL divergence (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
