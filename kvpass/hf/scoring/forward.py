"""What `optimize` puts around a model's forward pass."""

import inspect
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import KVPassError, OutOfRoom, Unsupported
from kvpass.hf.calls import check_salt
from kvpass.hf.optimized import OptimizedGenerate
from kvpass.hf.returned_cache import fill_cache, keeps_whole_text
from kvpass.hf.scoring import probes
from kvpass.hf.scoring.arguments import by_name, check_arguments
from kvpass.hf.scoring.loss import IGNORED, loss_of
from kvpass.hf.scoring.rows import Row, rows_of
from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.engine import Engine
from kvpass.runtime.scoring import Scored, score_all
from kvpass.upstream.accelerate_private import BEFORE_MIXED_PRECISION
from kvpass.upstream.torch_private import CallInterceptor, is_being_traced
from kvpass.upstream.transformers_private import CACHE_ARGUMENT
from kvpass.upstream.trl_private import FUSED_HEAD, call_fused_head
from kvpass.weights.pages import new_pages

_HUGE = 32 << 20  # bytes, from where malloc takes new pages too
_IN_BETWEEN = ("torch.", "accelerate.", "peft.", __name__)
_ON_ORIGINAL_CODE = ("transformers.generation.", "kvpass.")


class Scoring(CallInterceptor):
    def __call__(self, *args: Any, cache_salt: str | None = None, **kwargs: Any) -> Any:
        model = self.module
        check_salt(cache_salt)
        if is_being_traced() or torch.is_grad_enabled() or _caller().startswith(_ON_ORIGINAL_CODE):
            return self.original(*args, **kwargs)
        generate = vars(model).get("generate")
        if not isinstance(generate, OptimizedGenerate) or _is_part_of_a_loss(model):
            return self.original(*args, **kwargs)
        # If there is none, the report has the cause already.
        engine, cause, shares = generate.engine_for_scoring(), None, not generate.options.cache_codec
        try:
            if engine:
                return _scored(model, engine, by_name(model, args, kwargs), cache_salt, shares)
        except Unsupported as error:
            cause = error
        except OutOfRoom:
            cause = Unsupported("a row's KV does not fit in cache_memory", remedy="Raise cache_memory.")
        except KVPassError:
            pass  # the original code has errors of its own for bad input
        if cause:
            generate.note_fallback(cause, "scoring runs on the original code")
        return self.original(*args, **kwargs)


def _is_part_of_a_loss(model: PreTrainedModel) -> bool:
    """A trainer subtracts such log-probabilities from those with gradients. Their roundings must cancel."""
    return model.training and (
        model.dtype != torch.float32
        or torch.is_autocast_enabled(model.device.type)
        or BEFORE_MIXED_PRECISION in vars(model)
    )


def _caller() -> str:
    """The name of the module that has called the model."""
    frame: FrameType | None = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_IN_BETWEEN):
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def _scored(model: PreTrainedModel, engine: Engine, given: dict[str, Any], salt: Salt, shares: bool) -> Any:
    decoder = engine.decoder
    check_arguments(model, decoder, given)
    given = given | {"use_cache": False} if given.get(FUSED_HEAD) else given  # as TRL's head does
    rows, labels = rows_of(model, decoder, given, salt, shares), given.get("labels")
    if given.get(FUSED_HEAD):
        return _for_trl(model, engine, rows, given)
    output, length = probes.output_of(model, decoder), given["input_ids"].shape[1]
    use_cache = given.get("use_cache", getattr(model.config.get_text_config(), "use_cache", False))
    if use_cache and not (output.has_usual_cache and decoder.matches_own_cache):
        raise Unsupported("the model's cache has a layout of its own", remedy="Pass use_cache=False.")
    if labels is not None and not output.has_usual_loss:
        raise Unsupported("the model has a loss of its own", remedy="Compute it from the logits.")
    count = given.get("num_items_in_batch") if output.takes_count else None
    first = max(0, length - (given.get("logits_to_keep") or length))
    logits = _room_for(rows, length - first, decoder.logits_width, output.dtype, decoder.kv.device)
    if labels is not None:
        _fill_counted_pads(model, engine, rows, given, logits)

    cache, requests = probes.usual_cache(model) if use_cache else None, [row.request for row in rows]
    # `generate` would number a padded row's tokens otherwise.
    is_continued = all(len(row.columns) == length and not row.request.overlay.table_rows for row in rows)
    for request in requests:
        request.keeps_all_kv = cache is not None and keeps_whole_text(cache, decoder)
    with engine.serving(requests):
        score_all(engine, _texts(rows, logits, first))
        if cache is not None:
            fill_cache(cache, engine, requests, given.get("attention_mask"), length, is_continued)
        loss = None if labels is None else loss_of(model, logits, labels, count)
    result = output.kind(loss=loss, logits=logits, **{CACHE_ARGUMENT: cache} if use_cache else {})
    return result if given.get("return_dict", model.config.return_dict) else result.to_tuple()


def _for_trl(model: PreTrainedModel, engine: Engine, rows: list[Row], given: dict[str, Any]) -> Any:
    """Its own head reads the hidden states of the tokens before its labels."""
    width, length = probes.hidden_width(model, engine.decoder), given["input_ids"].shape[1]
    if any(_counted_pads(rows, given["labels"])):
        raise Unsupported("the labels count what follows a pad")
    is_counted = (given["labels"][:, 1:] != IGNORED).any(0)
    first = int(is_counted.int().argmax()) if is_counted.any() else length
    hidden = torch.zeros(len(rows), length, width, dtype=model.dtype, device=engine.decoder.kv.device)
    with engine.serving([row.request for row in rows]):
        score_all(engine, _texts(rows, hidden[:, first:], first), wants_hidden=True)
    return call_fused_head(model, hidden, given)


def _room_for(rows: list[Row], count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For the last columns' logits. Those of pads are zeros."""
    shape, nbytes = (len(rows), count, width), len(rows) * count * width * dtype.itemsize
    if device.type == "cpu" and nbytes >= _HUGE:
        return new_pages(nbytes).view(dtype).view(shape)  # which take far fewer faults
    logits = torch.empty(shape, dtype=dtype, device=device)
    for own, row in zip(logits, rows, strict=True):
        own[: max(0, row.columns.start - row.length + count)] = 0
        own[max(0, row.columns.stop - row.length + count) :] = 0
    return logits


def _texts(rows: list[Row], out: Tensor, first: int) -> list[Scored]:
    """`out` has the columns from `first` on."""
    parts = (
        own[max(0, row.columns.start - first) : max(0, row.columns.stop - first)]
        for own, row in zip(out, rows, strict=True)
    )
    return [Scored(row.request, part) for row, part in zip(rows, parts, strict=True) if len(part)]


def _counted_pads(rows: list[Row], labels: Tensor) -> list[list[int]]:
    """For each row, the columns of the pads whose logits the loss reads."""
    counted = (labels[:, 1:] != IGNORED).tolist()
    return [
        [column for column, counts in enumerate(own) if counts and column not in row.columns]
        for row, own in zip(rows, counted, strict=True)
    ]


def _fill_counted_pads(
    model: PreTrainedModel, engine: Engine, rows: list[Row], given: dict[str, Any], logits: Tensor
) -> None:
    """The usual labels count a row's first token, whose logits are those of the pad before it."""
    pads = _counted_pads(rows, given["labels"])
    if not (padded := [index for index, own in enumerate(pads) if own]):
        return
    columns = [rows[index].columns.start - 1 for index in padded]
    is_lone = all(pads[index] == [column] for index, column in zip(padded, columns, strict=True))
    if not (is_lone and (numbering := probes.numbering_of(model, engine.decoder)).has_blind_pads):
        remedy = f"Give pads, and a token that follows one, the label {IGNORED}."
        raise Unsupported("the labels count what follows a pad", remedy=remedy)
    ids = given["input_ids"]
    positions = ids.new_tensor(columns) if numbering.counts_pads else None
    if "position_ids" in given:
        positions = given["position_ids"].expand_as(ids)[padded, columns]
    logits[padded, columns] = probes.logits_of_pads(model, ids[padded, columns], positions).to(logits)
