"""Data parallelism. Every rank of a launched job runs these tests, side by side."""

import os
from pathlib import Path

import peft
import psutil
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import kvpass
from kvpass.runtime.parallel.process_group import GroupRanks

import forking
import tiny

RANK = int(os.environ["RANK"])
SHARED = Path(os.environ["SHARED_FOLDER"])
PROMPTS = [tiny.text(130, seed=index % 4) + tiny.text(5 + index, seed=index) for index in range(12)]


@pytest.fixture
def accelerator(request):
    AcceleratorState._shared_state.clear()
    return Accelerator(cpu=True, mixed_precision=getattr(request, "param", None))


def replies(made, prompts):
    return [made.generate(torch.tensor([prompt]), max_new_tokens=6)[0] for prompt in prompts]


@pytest.mark.parametrize("accelerator", [None, "bf16"], indirect=True)
@pytest.mark.parametrize("prepares_first", [False, True])
@pytest.mark.parametrize("weights", [None, "int8"])
def test_optimize_before_or_after_prepare(accelerator, prepares_first, weights):
    options, made = {"weights": weights, "strict": True}, tiny.model()
    alone = replies(kvpass.optimize(tiny.model(), **options) if weights else made, PROMPTS)
    if prepares_first:
        made = kvpass.optimize(accelerator.prepare(made), **options)
    else:
        made = accelerator.unwrap_model(accelerator.prepare(kvpass.optimize(made, **options)))
    together = kvpass.map_prompts(lambda own: replies(made, own), PROMPTS)
    assert len(together) == len(alone) and all(map(torch.equal, together, alone))
    # Each of the four beginnings was computed once, on one rank.
    assert kvpass.report(made).last.accelerated and kvpass.cache(made).stats().reused_tokens >= 4 * 130
    assert hasattr(kvpass.restore(made), "generate") is not prepares_first


def test_an_adapter_on_packed_weights_can_be_prepared(accelerator):
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"])).eval()
    alone = replies(kvpass.optimize(adapted, weights="int8"), PROMPTS[:1])
    assert torch.equal(*alone, *replies(accelerator.unwrap_model(accelerator.prepare(adapted)), PROMPTS[:1]))


def test_ranks_share_plans_and_the_disk_tier(accelerator, captures, monkeypatch):
    monkeypatch.setenv("KVPASS_HOME", str(SHARED / "home"))
    with accelerator.main_process_first():
        made = kvpass.optimize(tiny.model(), cache_dir=SHARED / "kv")
        tiny.answer(made, PROMPTS[0])
        kvpass.cache(made).flush()
    assert (len(captures), tiny.reuse_of(made).disk_tokens) == ((0, 134) if RANK else (1, 0))


def test_ranks_do_not_oversubscribe_cores():
    torch.set_num_threads(cores := os.cpu_count())
    kvpass.optimize(tiny.model())
    assert torch.get_num_threads() <= max(1, cores // 2)


@pytest.mark.parametrize("prompts", [[], ["one"], ["é" * 3000, "b", "a", "b"]])
def test_each_prompt_is_served_once_however_few_they_are(prompts):
    results = kvpass.map_prompts(lambda own: [{"rank": RANK, "text": text} for text in own], prompts)
    assert [result["text"] for result in results] == prompts
    assert len({result["rank"] for result in results}) == min(2, len(prompts))


def test_an_error_on_one_rank_is_raised_on_all():
    with pytest.raises(ZeroDivisionError if RANK else kvpass.KVPassError):
        kvpass.map_prompts(lambda own: [1 / (1 - RANK)], ["a", "b"])
    with pytest.raises(kvpass.KVPassError, match="different prompts"):
        kvpass.map_prompts(list, ["a", str(RANK)])
    assert kvpass.map_prompts(list, ["b", "a"]) == ["b", "a"]


def test_no_thread_of_a_group_outlives_the_exit_handlers(accelerator, monkeypatch):
    monkeypatch.setattr("atexit.register", (handlers := []).append)
    before, ranks = psutil.Process().num_threads(), GroupRanks()
    assert ranks.exchange("testing", [RANK]) == [[0], [1]] and psutil.Process().num_threads() > before
    handlers.pop()()
    assert psutil.Process().num_threads() <= before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_of_a_rank_is_refused_a_part_in_the_job_and_disturbs_nothing():
    def work():
        with pytest.raises(kvpass.KVPassError, match=f"forked from rank {RANK}"):
            kvpass.map_prompts(list, ["a"])

    assert kvpass.map_prompts(list, ["b", "a"]) == ["b", "a"]
    forking.succeeds(work)
    assert kvpass.map_prompts(list, ["b", "a"]) == ["b", "a"]
