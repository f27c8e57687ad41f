"""Tries every causal LM of transformers at a tiny size, and writes docs/models.md: `make models`."""

import argparse
import copy
import io
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kvpass
from benchmarks.tiny_configs import VOCABULARY, missing_modules, tiny_configs

NATIVE, PARTLY, FALLS_BACK = "Native", "Partly native", "Falls back"
UNTRIED, WRONG, CRASHES = "Not tried", "Wrong", "Crashes"
_MAX_PARAMETERS = 30e6
_LENGTH = 83  # past a window, a chunk and a block
_TOLERANCE = 2e-3  # of the logits' spread
_MEANING = {
    NATIVE: "Every op runs on the kernels.",
    PARTLY: "Some ops, or some calls, run on torch.",
    FALLS_BACK: "The model runs on its original code, with a warning. The cause is the first that was found.",
    UNTRIED: "The script could not make a tiny model that generates without kvpass.",
    WRONG: "These are bugs.",
    CRASHES: "These are bugs.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these, and write no file")
    args = parser.parse_args()
    if unknown := set(args.types) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"transformers has no causal LM of the type {', '.join(sorted(unknown))}")
    types, verdicts = args.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    with (
        tempfile.TemporaryDirectory() as home,
        ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), _quieten, [home]) as pool,
    ):
        for name, (verdict, cause) in zip(types, pool.map(judge, types), strict=True):
            print(f"{name}: {verdict}. {cause}", flush=True)
            verdicts[name] = verdict, cause
    if not args.types:
        (Path(__file__).parents[1] / "docs" / "models.md").write_text(_page(verdicts), encoding="utf-8")
    if bad := [name for name, (verdict, _) in verdicts.items() if verdict in (WRONG, CRASHES)]:
        raise SystemExit(f"Wrong or crashing: {', '.join(bad)}")


def judge(model_type: str) -> tuple[str, str]:
    try:
        baseline, expected = _tiny_model(model_type)
    except Exception as error:
        print(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:160]}", file=sys.stderr)
        return UNTRIED, ""
    try:
        model = kvpass.optimize(copy.deepcopy(baseline))
        ours = _logits(model)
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


def _tiny_model(model_type: str) -> tuple[PreTrainedModel, list[torch.Tensor]]:
    failure: Exception = ValueError("no config")
    for config in tiny_configs(model_type):
        try:
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > _MAX_PARAMETERS:
                    raise ValueError("too large")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            if missing := missing_modules(model):
                raise ValueError(f"it lacks {', '.join(sorted(missing))}")
            with torch.no_grad():
                # At their initial ones and zeros, norm weights and biases hide mistakes.
                for parameter in (parameter for parameter in model.parameters() if parameter.dim() == 1):
                    parameter.add_(0.2 * torch.randn_like(parameter))
            if torch.cat(expected := _logits(model)).isfinite().all():
                return model, expected
        except Exception as error:
            failure = error
    raise failure


def _logits(model: PreTrainedModel) -> list[torch.Tensor]:
    """For a left-padded batch, for its longer prompt alone, which the cache then has, and for scoring."""
    ids = torch.randint(5, VOCABULARY, (2, _LENGTH), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(_LENGTH) >= torch.tensor([[0], [9]])).long()
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "forced_eos_token_id": None}
    logits: list[torch.Tensor] = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores.clone())
        return scores

    for rows in (2, 1):
        model.generate((ids * mask)[:rows], attention_mask=mask[:rows], logits_processor=[note], **settings)
    with torch.no_grad():
        return [*logits, model(ids[:1]).logits[0]]


def _quieten(home: str) -> None:
    os.environ["KVPASS_HOME"] = home
    torch.set_num_threads(1)
    sys.stdout = io.StringIO()  # some models print
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def _page(verdicts: dict[str, tuple[str, str]]) -> str:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, (verdict, cause) in verdicts.items():
        groups[verdict][cause].append(f"`{name}`")
    counts = {verdict: sum(map(len, groups[verdict].values())) for verdict in _MEANING}
    introduction = f"""# Models

`make models` writes this page. It tries the {len(verdicts)} causal LM types of transformers
{transformers.__version__} at a tiny size, with random fp32 weights. Each has every kind of layer that its
type has, and the odd sizes of real configs. The logits have to be the unoptimized model's: for a left-padded
batch, on a cache hit, in scoring, and past a window, a chunk and a block.

**{counts[NATIVE] + counts[PARTLY]} are accelerated, {counts[WRONG]} are wrong, and {counts[CRASHES]} crash.**
A checkpoint with other settings may fare otherwise, as its `report` will say.
Sparse attention is served only for texts in which it selects every key, and these texts are that short."""
    lines = [introduction]
    for verdict in filter(counts.get, _MEANING):
        lines.append(f"\n## {verdict} ({counts[verdict]})\n\n{_MEANING[verdict]}\n")
        if list(causes := groups[verdict]) == [""]:
            lines.append(", ".join(causes[""]))
        else:
            lines.append("| cause | types |\n|---|---|")
            lines += [f"| {cause} | {', '.join(names)} |" for cause, names in sorted(causes.items())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
