"""Tries every model type of transformers at a tiny size, and writes docs/models.md: `make models`."""

import argparse
import copy
import functools
import io
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import kvpass
from benchmarks.tiny_configs import VOCABULARY, missing_modules, tiny_configs
from benchmarks.tiny_towers import image_prompts, tiny_image_configs

NATIVE, PARTLY, FALLS_BACK = "Native", "Partly native", "Falls back"
UNTRIED, WRONG, CRASHES = "Not tried", "Wrong", "Crashes"
Verdicts = dict[str, tuple[str, str]]  # for each type, with its cause
Run = Callable[[PreTrainedModel], list[torch.Tensor]]
_TYPES = {False: MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, True: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
_MAX_PARAMETERS = 30e6
_LENGTH = 83  # past a window, a chunk and a block
_TOLERANCE = 2e-3  # of the logits' spread
_MEANING = {
    NATIVE: "Every op of the language model runs on the kernels.",
    PARTLY: "Some ops, or some calls, run on torch.",
    FALLS_BACK: "The model runs on its original code, with a warning. The cause is the first that was found.",
    UNTRIED: "The script could not make a tiny model and inputs that generate without kvpass.",
    WRONG: "These are bugs.",
    CRASHES: "These are bugs.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these, and write no file")
    args = parser.parse_args()
    if unknown := set(args.types).difference(*_TYPES.values()):
        parser.error(f"transformers has no model of the type {', '.join(sorted(unknown))}")
    verdicts: dict[bool, Verdicts] = {False: {}, True: {}}
    with (
        tempfile.TemporaryDirectory() as home,
        ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), _quieten, [home]) as pool,
    ):
        for has_images, known in _TYPES.items():
            types = sorted(known.keys() & (args.types or known))
            judged = pool.map(functools.partial(judge, has_images=has_images), types)
            for name, (verdict, cause) in zip(types, judged, strict=True):
                print(f"{name}{' with images' * has_images}: {verdict}. {cause}", flush=True)
                verdicts[has_images][name] = verdict, cause
    if not args.types:
        page = _page(verdicts[False], verdicts[True])
        (Path(__file__).parents[1] / "docs" / "models.md").write_text(page, encoding="utf-8")
    if bad := [name for own in verdicts.values() for name in own if own[name][0] in (WRONG, CRASHES)]:
        raise SystemExit(f"Wrong or crashing: {', '.join(bad)}")


def judge(model_type: str, has_images: bool = False) -> tuple[str, str]:
    try:
        baseline, run, expected = _tiny_model(model_type, has_images)
    except Exception as error:
        print(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:160]}", file=sys.stderr)
        return UNTRIED, ""
    try:
        model = kvpass.optimize(copy.deepcopy(baseline))
        ours = run(model)
    except Exception as error:
        return CRASHES, f"{type(error).__name__}: {error}"[:200]
    for own, theirs in zip(ours, expected, strict=True):
        if not (distance := (own - theirs).abs().max() / theirs.std()) <= _TOLERANCE:
            return WRONG, f"its logits are off by {distance:.2g} of their spread"
    report = kvpass.report(model)
    # What follows from a cause is in the heading, and where it was found does not matter.
    causes = (re.sub(r", so .*| in \S+(?= mixes)", "", reason) for reason in report.fallbacks)
    is_served = report.last is not None and report.last.accelerated
    verdict = FALLS_BACK if not is_served else PARTLY if report.fallbacks else NATIVE
    return verdict, "; ".join(causes)


def _tiny_model(model_type: str, has_images: bool) -> tuple[PreTrainedModel, Run, list[torch.Tensor]]:
    failure: Exception = ValueError("no config, or no inputs")
    kind = AutoModelForImageTextToText if has_images else AutoModelForCausalLM
    for config in (tiny_image_configs if has_images else tiny_configs)(model_type):
        try:
            with torch.device("meta"):
                if kind.from_config(config).num_parameters() > _MAX_PARAMETERS:
                    raise ValueError("too large")
            torch.manual_seed(0)
            model = kind.from_config(config, dtype=torch.float32).eval()
            if not has_images and (missing := missing_modules(model)):
                raise ValueError(f"it lacks {', '.join(sorted(missing))}")
            with torch.no_grad():
                # At their initial ones and zeros, weights hide mistakes.
                for parameter in model.parameters():
                    if parameter.dim() == 1 or (has_images and not parameter.any()):
                        parameter.add_(0.2 * torch.randn_like(parameter))
            for run in _runs_with_images(model) if has_images else [_logits]:
                try:
                    if torch.cat(expected := run(model)).isfinite().all():
                        return model, run, expected
                except Exception as error:
                    failure = error
        except Exception as error:
            failure = error
    raise failure


def _logits(model: PreTrainedModel) -> list[torch.Tensor]:
    """For a left-padded batch, for its longer prompt alone, which the cache then has, and for scoring."""
    ids = torch.randint(5, VOCABULARY, (2, _LENGTH), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(_LENGTH) >= torch.tensor([[0], [9]])).long()
    calls = [{"input_ids": (ids * mask)[:rows], "attention_mask": mask[:rows]} for rows in (2, 1)]
    with torch.no_grad():
        return [*_generated_logits(calls, model), model(ids[:1]).logits[0]]


def _runs_with_images(model: PreTrainedModel) -> Iterator[Run]:
    """Each asks twice, and then with other pixels."""
    for call in image_prompts(model):
        other = call | {"pixel_values": call["pixel_values"].flip(-1)}
        yield functools.partial(_generated_logits, [call, call, other])


def _generated_logits(calls: list[dict[str, torch.Tensor]], model: PreTrainedModel) -> list[torch.Tensor]:
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "forced_eos_token_id": None}
    logits: list[torch.Tensor] = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores.clone())
        return scores

    for call in calls:
        model.generate(**call, logits_processor=[note], **settings)
    return logits


def _quieten(home: str) -> None:
    os.environ["KVPASS_HOME"] = home
    torch.set_num_threads(1)
    sys.stdout = io.StringIO()  # some models print
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def _page(of_text: Verdicts, with_images: Verdicts) -> str:
    return f"""# Models

`make models` writes this page. It tries the model types of transformers {transformers.__version__} at a tiny
size, with random fp32 weights. A checkpoint with other settings may fare otherwise, as its `report` will say.

## Text

Each of the {len(of_text)} causal LM types has every kind of layer that its type has, and the odd sizes of
real configs. The logits have to be the unoptimized model's: for a left-padded batch, on a cache hit, in
scoring, and past a window, a chunk and a block. Sparse attention is served only for texts in which it selects
every key, and these texts are that short.

{_lists(of_text)}

## With images

Each of the {len(with_images)} image-text-to-text types gets a left-padded batch with an image in each row.
The logits have to be the unoptimized model's: at first, on a cache hit, and with other pixels. A type that
falls back with images may still be served without.

{_lists(with_images)}
"""


def _lists(verdicts: Verdicts) -> str:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, (verdict, cause) in verdicts.items():
        groups[verdict][cause].append(f"`{name}`")
    counts = {verdict: sum(map(len, groups[verdict].values())) for verdict in _MEANING}
    served = counts[NATIVE] + counts[PARTLY]
    lines = [f"**{served} are accelerated, {counts[WRONG]} are wrong, and {counts[CRASHES]} crash.**"]
    for verdict in filter(counts.get, _MEANING):
        lines.append(f"\n### {verdict} ({counts[verdict]})\n\n{_MEANING[verdict]}\n")
        if list(causes := groups[verdict]) == [""]:
            lines.append(", ".join(causes[""]))
        else:
            lines.append("| cause | types |\n|---|---|")
            lines += [f"| {cause} | {', '.join(names)} |" for cause, names in sorted(causes.items())]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
