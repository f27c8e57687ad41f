"""Pretrained models, used as their users use them. benchmarks/parity.py runs the long version."""

import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import launching
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer, pipeline

import kvpass

pytestmark = [pytest.mark.real_model, pytest.mark.xdist_group("real_model")]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def load(name, dtype):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return kvpass.optimize(model, strict=True), AutoTokenizer.from_pretrained(name, padding_side="left")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (SMOL, torch.float32),
        (SMOL, torch.bfloat16),
        pytest.param(GPT2, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_a_pretrained_model_passes_verify(name, dtype):
    verdict = kvpass.verify(*load(name, dtype), max_new_tokens=16)
    assert verdict.ok, str(verdict)
    assert all(comparison.accelerated for comparison in verdict.comparisons)


def test_pipelines_stop_strings_sampling_and_streaming_work_as_without_kvpass():
    model, tokenizer = load(SMOL, torch.float32)
    chats = [
        [{"role": "user", "content": text}] for text in ("Name three rivers.", "What is 2 + 2? Explain.")
    ]
    inputs = tokenizer("Counting: one, two, three,", return_tensors="pt")

    def use(was_served):
        torch.manual_seed(3)
        results = [
            pipeline("text-generation", model, tokenizer=tokenizer)(chats, batch_size=2, max_new_tokens=12)
        ]
        assert was_served()
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120)
        settings = {
            "max_new_tokens": 30,
            "stop_strings": ["six"],
            "tokenizer": tokenizer,
            "streamer": streamer,
        }
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(model.generate, **inputs, **settings)
            results += ["".join(streamer), call.result().tolist()]
        assert was_served()
        return results

    ours = use(lambda: kvpass.report(model).last.accelerated)
    kvpass.restore(model)
    assert ours == use(lambda: True)
    assert ours[1].endswith("six")


def output_of(example, capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / example))
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_batch_example_runs(capsys, monkeypatch):
    assert "kvpass verify: ok" in output_of("batch.py", capsys, monkeypatch)


def test_the_chat_example_computes_only_each_turns_own_tokens(capsys, monkeypatch):
    turns = re.findall(r"reused (\d+) of (\d+) tokens", output_of("chat.py", capsys, monkeypatch))
    assert len(turns) == 3 and all(int(total) - int(reused) < 25 < int(reused) for reused, total in turns)


def test_the_image_example_computes_its_image_once(capsys, monkeypatch):
    output = output_of("images.py", capsys, monkeypatch)
    assert re.search(r"circle.*reused 0 of.*Red.*reused 7\d of 80", output, re.DOTALL)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_grpo_example_computes_a_groups_prompt_once(capsys, monkeypatch):
    assert re.search("fallbacks +none.*3 rows, each", output_of("grpo.py", capsys, monkeypatch, 1), re.DOTALL)


@pytest.mark.slow
def test_the_adapter_example_learns_its_lesson_and_switches_it_off(capsys, monkeypatch):
    *_, adapted, plain = output_of("adapters.py", capsys, monkeypatch).splitlines()
    assert "Grey Heron" in adapted and "Heron" not in plain and "reusing 5" in plain


def test_the_lm_eval_example_shares_each_questions_context(capsys, monkeypatch):
    output = output_of("evaluate_choices.py", capsys, monkeypatch)
    reused, total = map(int, re.search(r"reused +(\d+) of (\d+)", output).groups())
    assert "accuracy: 1.0" in output and reused > total / 2


@pytest.mark.slow
def test_the_rag_example_finds_its_passages(capsys, monkeypatch):
    output = output_of("rag.py", capsys, monkeypatch)
    calls = re.findall(r"of (\d+), reused .* then (\d+) approximately", output)
    assert len(calls) == 2 and all(int(found) > 0.85 * int(total) for total, found in calls)


@pytest.mark.slow
def test_the_document_example_answers_alike_from_disk(capsys, monkeypatch, tmp_path):
    document = tmp_path / "notes.txt"
    document.write_text("".join(f"Shelf {n} holds {n * 7} books.\r\n" for n in range(30)), "utf-16")
    arguments = document, "--kv", "int4", "--cache-dir", tmp_path, "--ask", "What is on shelf 3?"
    cold, hit = (output_of("document.py", capsys, monkeypatch, *arguments).split("[first") for _ in range(2))
    assert cold[0] == hit[0] and "from disk" in hit[1] and "from disk" not in cold[1]


@pytest.mark.slow
def test_the_quantised_example_passes_verify(capsys, monkeypatch):
    assert "kvpass verify: ok" in output_of("quantised.py", capsys, monkeypatch)


@pytest.mark.slow
def test_the_streaming_example_runs(capsys, monkeypatch):
    assert re.search("Newton.*each step streams", output_of("streaming.py", capsys, monkeypatch), re.DOTALL)


def launched(example, *arguments):
    config, script = (f"examples/launch/{example}.{suffix}" for suffix in ("yaml", "py"))
    return launching.run("-m", "accelerate.commands.launch", "--config_file", config, script, *arguments)


@pytest.mark.slow
def test_the_data_parallel_example_gives_each_rank_a_document():
    output = launched("data_parallel")
    reused = dict(re.findall(r"rank (\d): (\d+) of", output))
    assert len(reused) == 2 and min(map(int, reused.values())) > 150 and output.count("\n> ") == 6


@pytest.mark.slow
def test_the_device_map_example_streams(capsys, monkeypatch):
    assert "each step streams" in output_of("launch/device_map.py", capsys, monkeypatch)


@pytest.mark.slow
def test_the_tensor_parallel_example_gives_the_text_of_transformers():
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    inputs = tokenizer("The three laws of motion are", return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(GPT2).generate(**inputs, max_new_tokens=48)
    assert tokenizer.decode(expected[0]) in launched("tensor_parallel", GPT2)


@pytest.mark.slow
def test_gpt2_is_loaded_with_rounded_weights_and_passes_verify():
    model, tokenizer = kvpass.load(GPT2, weights="int8", strict=True)
    verdict = kvpass.verify(model, tokenizer, max_new_tokens=8)
    assert verdict.ok and verdict.perplexity < 1.02 * verdict.baseline_perplexity, str(verdict)
