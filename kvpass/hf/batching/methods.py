"""What `optimize` puts in the place of `generate_batch` and `init_continuous_batching`.

transformers' own `continuous_batching_context_manager` calls the latter.
"""

import functools
import time
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousMixin
from transformers.generation.continuous_batching.requests import GenerationOutput

from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.batching.completion import Completion
from kvpass.hf.batching.manager import Manager
from kvpass.hf.batching.runner import Runner, optimized, ranks_of
from kvpass.hf.batching.settings import BatchSettings, logger, output_of
from kvpass.hf.calls import check_salt
from kvpass.reporting import Call
from kvpass.weights.dispatched import device_of

_has_fallen_back = ContextVar("has_fallen_back", default=False)


def generate_batch(
    model: PreTrainedModel,
    inputs: list[list[int]],
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    *args: Any,
    cache_salt: str | None = None,
    **kwargs: Any,
) -> dict[str, GenerationOutput]:
    configs, ranks = (generation_config, continuous_batching_config), ranks_of(model)
    with ranks.together("calling generate_batch"):
        started = time.perf_counter()
        check_salt(cache_salt)
        if len(inputs) == 0:
            return {}
        ranks.share_random_state(device_of(model))
        # With this argument it is the fallback of a `generate` call, whose salt has not come along.
        settings = None if kwargs.get("cache_implementation") == "paged" else _served(model, *configs)
        if settings is None:
            return _on_original_code(
                model, inputs, *configs, record_timestamps, progress_bar, *args, **kwargs
            )
        names: dict[Completion, str] = {}
        for number, ids in enumerate(inputs):
            jobs = settings.completions(
                f"req_{number}", ids, kwargs.get("max_new_tokens"), cache_salt=cache_salt
            )
            names |= {job: name for name, job in jobs.items()}
        runner = Runner(model, settings.max_running)
        runner.record(list(names), started, _run(runner, names, progress_bar))
    return {name: output_of(name, job, record_timestamps) for job, name in names.items()}


def init_continuous_batching(
    model: PreTrainedModel,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    configs = generation_config, continuous_batching_config
    if not _has_fallen_back.get():
        if ranks_of(model).count > 1:
            raise KVPassError(
                'With parallel="tensor" all ranks must take the same requests in the same step, which a '
                "manager cannot promise. Call generate_batch on each rank."
            )
        if settings := _served(model, *configs):
            return Manager(model, settings)
    return ContinuousMixin.init_continuous_batching(model, *configs, *args, **kwargs)


_METHODS = (generate_batch, init_continuous_batching)


def put_on(model: PreTrainedModel) -> None:
    """Not in the place of a class's or an instance's own. A partial follows the model through copies."""
    for method in _METHODS:
        if getattr(type(model), name := method.__name__, None) is getattr(ContinuousMixin, name):
            vars(model).setdefault(name, functools.partial(method, model))


def take_off(model: PreTrainedModel) -> None:
    for method in _METHODS:
        if getattr(vars(model).get(method.__name__), "func", None) is method:
            delattr(model, method.__name__)


def _served(model: PreTrainedModel, *configs: Any) -> BatchSettings | None:
    model.eval()  # as transformers does
    if (generate := optimized(model)) is None or generate.current_engine() is None:
        return None
    try:
        return BatchSettings(model, *configs)
    except Unsupported as cause:
        generate.note_fallback(cause, "it runs on the original code")
        return None


def _run(runner: Runner, names: dict[Completion, str], has_bar: bool) -> int:
    def on_end(job: Completion) -> None:
        if isinstance(job.error, Unsupported):
            raise job.error
        bar.update()

    with tqdm(total=len(names), disable=not has_bar, desc="kvpass: generating", unit="request") as bar:
        # Prompts that begin alike then run while their prefix is still cached.
        steps = runner.run(sorted(names, key=lambda job: job.prompt_ids), on_end)
    if failed := [job for job in names if job.error]:
        message = "kvpass: %d of %d requests failed, and their results say why. The first is %s: %s"
        logger.error(message, len(failed), len(names), names[failed[0]], failed[0].error)
    return steps


def _on_original_code(model: PreTrainedModel, *args: Any, **kwargs: Any) -> dict[str, GenerationOutput]:
    started, before = time.perf_counter(), _has_fallen_back.set(True)
    try:
        outputs = ContinuousMixin.generate_batch(model, *args, **kwargs)
    finally:
        _has_fallen_back.reset(before)
    if generate := optimized(model):
        prompt = sum(len(output.prompt_ids) for output in outputs.values())
        new = sum(len(output.generated_tokens) for output in outputs.values())
        generate.record(Call.on_original_code(prompt, new, started))
    return outputs
