"""Compares a plan, and then the kernels that run it, with the original code in fp32."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpass.compiler.capture.call_trace import collecting_calls
from kvpass.compiler.capture.recording import attention_layers
from kvpass.compiler.capture.tape import Tape
from kvpass.compiler.self_check.check_cache import cached_check
from kvpass.compiler.self_check.indexers import check_selects_all
from kvpass.compiler.self_check.original import Original, Text
from kvpass.compiler.self_check.patches import check_patches
from kvpass.compiler.self_check.plan_on_torch import run_plan
from kvpass.compiler.self_check.upcast import UpcastMode
from kvpass.errors import Unsupported
from kvpass.kernels.ops import Attend, ExpertLinear
from kvpass.kernels.plan import Plan
from kvpass.kernels.plan_text import to_text
from kvpass.kernels.step import BLOCK_SIZE, NOWHERE, ZEROS, Step, Visit
from kvpass.runtime.cache.pool import NULL_BLOCK
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.weights.digest import digest_of
from kvpass.weights.packed_tensor import PackedTensor, format_of

# A text crosses a block's edge, and then leaps.
_POSITIONS = [*range(BLOCK_SIZE + 2), 255, 1000, 4099, 33_001, 131_075, 1_000_003, 1_000_004]
# Not the number that models are captured with, so that anything baked in from that shows.
_SHORT, _ROWS = 6, 8
# The errors allowed, as a share of the values' spread.
_PLAN_TOLERANCE = 2e-5
# The kernels round KV and a product's inputs to the model's dtype, and a packed matrix's inputs to 8 bits.
_KERNEL_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.3}
_KERNEL_TOLERANCE_IF_PACKED = 0.3
# At a near tie, that rounding decides between two experts. Wrong kernels fail on every text.
_TEXTS_IF_ROUTED = 6


class SelfCheck:
    def __init__(self, model: PreTrainedModel, decoder: Decoder) -> None:
        self._model, self._decoder = model, decoder
        self._original = Original(model)
        end, stable = decoder.positions.end, decoder.plan.stable_length
        # If there is a second position table, a second text takes that.
        ends = [min(end, stable or end), *[end] * bool(decoder.plan.last_position)]
        self._texts = [_text(decoder.vocabulary, end) for end in ends]
        self._short = self._texts[0].first(_SHORT)
        # Capture never runs the model's own attention, cache or `generate`, which may have been patched too.
        with collecting_calls() as calls:
            self.original_ops = self._original.hash_ops(decoder.plan, self._texts[0], self._short)
        self._cache_layout = self._original.cache_layout
        self.fixed = self._original.unplanned  # digests of the weights for whose values alone it has passed
        self._tensors = decoder.tensors
        check_patches(model, decoder, calls, self._short, ends[0])

    def run(self, plan: Plan, tape: Tape, signature: str, ranks: Ranks) -> None:
        """Raises Unsupported if anything differs. `plan` is the decoder's, before any KV is sealed."""
        _check_windows(plan, tape)
        decoder = self._decoder
        subject = [signature.encode(), self.original_ops.encode(), to_text(plan)]
        blank = [name for name in plan.weights if _is_constant(decoder.tensors[name])]
        subject.append(repr(blank).encode())
        check_plan = functools.partial(self._check_plan, plan, tape)
        # A new adapter's zeros would hide a fault, and the first step of training changes them.
        if others := {
            name: _filled(decoder.tensors[name]) for name in blank if _is_adapter(decoder.tensors[name])
        }:
            self._original, self._tensors = (
                Original(self._model, others=others),
                {**decoder.tensors, **others},
            )
        self.fixed |= {name: digest_of([decoder.tensors[name]]) for name in blank if name not in others}
        decoder.matches_own_cache = cached_check(check_plan, subject, ranks)
        has_latents = any(op.value_q for op in plan.ops(Attend))
        if has_latents and not decoder.matches_own_cache and not _indexed_lengths(tape):
            decoder.expands_latents = True
            decoder.matches_own_cache = cached_check(check_plan, [*subject, b"expanded"], ranks)
        decoder.own_cache = self._cache_layout
        # The kernels always run. Only the original's answer to the very same logits is spared.
        try:
            logits = self._kernel_logits(self._short)
        except ValueError as error:  # their checks name the limit
            raise Unsupported(f"the kernels refuse its sizes ({error})") from error
        check_kernels = functools.partial(self._check_kernels, logits)
        cached_check(check_kernels, [*subject, logits.cpu().numpy().tobytes()], ranks)

    def _check_plan(self, plan: Plan, tape: Tape) -> bool:
        """Returns whether the plan's KV is what the model's own cache would hold."""
        if lengths := _indexed_lengths(tape):
            check_selects_all(self._model, min(lengths))
        # That also holds an indexer's keys, which no plan computes.
        return self._compare_texts(plan) and not lengths

    def _compare_texts(self, plan: Plan) -> bool:
        # Some models magnify fp32's rounding past the tolerance. A fault stays in fp64 too.
        with contextlib.suppress(Unsupported):
            return all([self._compare(plan, text, torch.float32) for text in self._texts])  # noqa: C419
        return all([self._compare(plan, text, torch.float64) for text in self._texts])  # noqa: C419

    def _compare(self, plan: Plan, text: Text, dtype: torch.dtype) -> bool:
        count, short = len(text.tokens), len(self._short.tokens)
        # Trained models put huge values in the first token and cancel them at the end, so it is left out.
        wanted = range(max(1, min(short - 2, count - _ROWS)), count)
        rows = sorted({*wanted[-_ROWS:], short - 2, short - 1})
        tries_generate = self._original.prepares_own_inputs and text is self._texts[0]
        with torch.inference_mode(), UpcastMode(dtype):
            ours = run_plan(plan, self._tensors, self._model.device, text, rows)
            generated = self._original.generated_logits(self._short) if tries_generate else None
            theirs = self._original.prefill_and_decode(text, len(wanted[-_ROWS:]))
        if not _logits_agree(ours.logits[-len(theirs.logits) :], theirs.logits, _PLAN_TOLERANCE):
            raise Unsupported("the compiled model's logits differ from the original's in the self-check")
        at = rows.index(short - 2)
        if generated is not None and not _logits_agree(ours.logits[at : at + 2], generated, _PLAN_TOLERANCE):
            raise Unsupported("its generate gives forward other inputs than the tokens and their positions")
        kv = [self._decoder.as_cached(layer, *pair) for layer, pair in enumerate(ours.kv)]
        return _kv_agrees(kv, theirs.kv) and _states_agree(ours.states, theirs.states)

    def _check_kernels(self, logits: Tensor) -> bool:
        parameters = list(self._model.parameters())
        tolerance = max(_KERNEL_TOLERANCE[parameter.dtype] for parameter in parameters)
        tolerance = max(tolerance, _KERNEL_TOLERANCE_IF_PACKED * any(map(format_of, parameters)))
        is_routed = self._decoder.plan.ops(ExpertLinear)
        # Programs often let a GPU multiply fp32 as TF32, whose own error is about that tolerance.
        is_fine = self._model.device.type == "cuda" and tolerance == _KERNEL_TOLERANCE[torch.float32]
        for shift in range(_TEXTS_IF_ROUTED if is_routed else 1):
            tokens = [(token + shift) % self._decoder.vocabulary for token in self._short.tokens]
            text = self._short._replace(tokens=tokens)
            with torch.inference_mode(), UpcastMode(torch.float64 if is_fine else torch.float32):
                expected, _ = Original(self._model).forward(text, len(tokens) - 1)
            if _logits_agree(self._kernel_logits(text) if shift else logits, expected, tolerance):
                return True
        raise Unsupported("the kernels' logits differ from the original's in the self-check")

    @torch.inference_mode()
    def _kernel_logits(self, text: Text) -> Tensor:
        """In two steps, so that the last token reads the others from the pool."""
        decoder, (tokens, positions) = self._decoder, text
        null = [[NULL_BLOCK]] * len(decoder.kv.windows)
        count, visits = len(tokens) - 1, [Visit(0, ZEROS, NULL_BLOCK)]
        visits += [Visit(row, store=NULL_BLOCK) for row in range(1, count)]
        first = Step(tokens[:-1], positions[:-1], [count], null, positions[1:-1], null, visits=[visits])
        earlier = decoder(first).clone()
        # Twice, as on a GPU the first step of a shape is recorded, and all others are replayed.
        for token, store in [(0, NOWHERE)] * (self._model.device.type == "cuda") + [(tokens[-1], NULL_BLOCK)]:
            last = decoder(
                Step([token], positions[-1:], [1], null, [0], null, visits=[[Visit(0, NULL_BLOCK, store)]])
            )
        return torch.cat([earlier, last])


def _text(vocabulary: int, end: int) -> Text:
    positions = sorted({min(position, end - 1) for position in _POSITIONS})
    return Text([(2 * i + 1) * vocabulary // 157 % vocabulary for i in _spread(len(positions))], positions)


def _spread(count: int) -> list[int]:
    """Distinct numbers below 73, of which any few lie far apart."""
    return [(5 + 28 * i) % 73 for i in range(count)]


def _indexed_lengths(tape: Tape) -> list[int]:
    return [layer.longest for layer in attention_layers(tape) if layer.indexed]


def _check_windows(plan: Plan, tape: Tape) -> None:
    """Against the model's masks, as no text of a check's length could show a long one."""
    expected = [(layer.window, layer.chunked) for layer in attention_layers(tape)]
    kept, attends = {layer.keys: layer.window for layer in plan.layers}, plan.ops(Attend)
    windows = [(op.window, op.chunked) for op in attends]
    if windows != expected or any(op.window != kept[op.keys] for op in attends):
        raise Unsupported("the compiled model's attention differs from the original's in the self-check")


def _is_constant(weight: Tensor) -> bool:
    """Such values can hide a fault, so trained ones are checked again."""
    if isinstance(weight, PackedTensor) or not weight.numel():
        return False
    # Not by one row, which may be an embedding's for the pad.
    rows = (0,) * (weight.dim() - 1), tuple(size // 2 for size in weight.shape[:-1])
    return len({value for row in rows for value in weight[row].flatten()[:8].tolist()}) < 2


def _is_adapter(weight: Tensor) -> bool:
    return weight.dim() == 2 and weight.is_floating_point() and not weight.count_nonzero()


def _filled(weight: Tensor) -> Tensor:
    values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return nn.Parameter((values * 0.1 / weight.shape[1] ** 0.5).to(weight), weight.requires_grad)


def _logits_agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    # Some models forbid tokens with a huge negative logit, which would swamp the spread.
    usable = expected.abs() < 1e4
    if actual.shape != expected.shape or not usable.any() or not torch.equal(actual.abs() < 1e4, usable):
        raise Unsupported("the compiled model and the original disagree on which logits are finite")
    middle = expected.nanmedian(-1, keepdim=True).values
    return _is_close((actual - middle)[usable], (expected - middle)[usable], tolerance)


def _kv_agrees(ours: list[tuple[Any, Any]], theirs: list[tuple[Any, Any]]) -> bool:
    # Some models cache keys in another form.
    return len(ours) == len(theirs) and all(
        cached is not None and _is_close(own[:, -1:], cached[:, -1:], _KERNEL_TOLERANCE[torch.float32])
        for pairs in zip(ours, theirs, strict=True)
        for own, cached in zip(*pairs, strict=True)
    )


def _states_agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        _is_close(*pair, _KERNEL_TOLERANCE[torch.float32]) for pair in pairs
    )


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())
