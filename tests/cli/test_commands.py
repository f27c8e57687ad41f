import dataclasses
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import scripted
import torch
import typer
from transformers import AutoModelForCausalLM, GenerationConfig

import kvpass
from kvpass.cli import bench_worker, checks, output
from kvpass.cli.app import app
from kvpass.kernels.sealed import BITS
from kvpass.weights.rounding import FORMATS

import tiny

TOKENIZER = tiny.byte_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.saved_for_chat(tmp_path_factory.mktemp("model"))


def reply(folder, *turns, **settings):
    """Of unoptimized transformers. The turns are pairs of role and content, or one raw text."""
    if isinstance(turns[0], str):
        inputs = TOKENIZER(turns[0], return_tensors="pt")
    else:
        chat = [{"role": role, "content": content} for role, content in turns]
        inputs = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(5)
    ids = model.generate(**inputs, max_new_tokens=12, **settings)
    return TOKENIZER.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_help_imports_neither_torch_nor_transformers():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvpass", "serve", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--max-queue" in done.stdout
    assert not {"torch", "transformers", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_optimum_cli_has_the_commands():
    command = [Path(sys.executable).with_name("optimum-cli"), "kvpass", "cache", "--help"]
    assert (
        "optimum-cli kvpass cache"
        in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


def test_every_option_is_a_flag_of_every_command_that_runs_a_model():
    commands = typer.main.get_command(app).commands
    options = {field.name: field.metadata for field in dataclasses.fields(kvpass.Options)}
    for command in [
        *map(commands.get, ("generate", "chat", "serve", "doctor", "bench", "verify")),
        commands["cache"].commands["warm"],
    ]:
        assert {f"--{name.replace('_', '-')}" for name in options} <= {
            flag for p in command.params for flag in p.opts
        }
    assert (options["kv"]["choices"], options["weights"]["choices"]) == ((None, *BITS), (None, *FORMATS))


def test_generate_gives_transformers_reply_from_an_argument_a_file_or_standard_input(run, folder, tmp_path):
    (file := tmp_path / "prompt.txt").write_text("[bold]é\r\n", encoding="utf-16")
    command, expected = (
        ("generate", folder, "--max-new-tokens=12"),
        (0, reply(folder, ("user", "[bold]é")) + "\n", ""),
    )
    assert (
        run(*command, "[bold]é")
        == run(*command, "-f", file)
        == run(*command, stdin=file.read_bytes())
        == expected
    )
    [result] = run(*command, "Why?", "-f", file, "--system=Be brief.", "--json").results
    assert result["text"] == reply(folder, ("system", "Be brief."), ("user", "[bold]é\n\nWhy?"))
    assert (result["new_tokens"], result["finish_reason"], result["accelerated"]) == (12, "length", True)


def test_generate_samples_by_its_seed_and_stops_before_a_stop_string(run, folder):
    text = reply(folder, "Once", do_sample=True, temperature=2.0, top_p=0.8)
    command = (
        "generate",
        folder,
        "Once",
        "--raw",
        "--max-tokens=12",
        "--temperature=2",
        "--top-p=0.8",
        "--seed=5",
        "--json",
    )
    assert run(*command).results[0]["text"] == text
    stop = next(letter for letter in text[3:] if letter.isalnum())
    [stopped] = run(*command, "--stop", stop).results
    assert (stopped["text"], stopped["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_a_batch_is_answered_in_its_order(run, folder):
    chat = {"messages": [{"role": "user", "content": "Third"}]}
    lines = b'"A long prompt"\n\n{"id": "b", "prompt": "Short"}\n' + json.dumps(chat).encode()
    results = run(
        "generate", folder, "--batch=-", "--batch-size=2", "--max-new-tokens=12", stdin=lines
    ).results
    assert [result["text"] for result in results] == [
        reply(folder, ("user", text)) for text in ("A long prompt", "Short", "Third")
    ]
    assert [(result["line"], result.get("id")) for result in results] == [(1, None), (3, "b"), (4, None)]


@pytest.mark.filterwarnings("ignore::kvpass.FallbackWarning")
@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_a_batch_follows_the_generation_config_and_the_stops_as_one_prompt_does(run, tmp_path, kind):
    folder = tiny.saved_for_chat(tmp_path / kind, kind, initializer_range=0.1)
    GenerationConfig(repetition_penalty=3.0, eos_token_id=tiny.END).save_pretrained(folder)
    texts = ["A long prompt", "Short", "Third"]
    stop = reply(folder, ("user", texts[0])).replace("\0", "")[-2:]
    flags = "generate", folder, "--max-new-tokens=12", f"--stop={stop}"
    batch = run(*flags, "--batch=-", stdin="\n".join(map(json.dumps, texts)).encode())
    for line, text in zip(batch.out.splitlines(), texts, strict=True):
        ours, alone = json.loads(line), json.loads(run(*flags, text, "--json").out)
        assert ours["text"] == reply(folder, ("user", text)).partition(stop)[0]
        assert ours.items() - alone.items() == {("line", ours["line"])}


def test_a_batch_shows_a_terminal_its_progress_and_names_the_line_that_fails(run, folder, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    lines = f'"Short"\n"{"long " * 99}"\n"Unanswered"'.encode()
    done = run("generate", folder, "--batch=-", "--max-new-tokens=9", "--cache-memory=128KiB", stdin=lines)
    assert [json.loads(line)["line"] for line in done.out.splitlines()] == [1]
    assert done.status
    assert "0/3" in done.err
    assert "Standard input, line 2: " in done.err


def test_a_chat_remembers_until_it_is_reset(run, folder):
    turns = "Hi\r\n\r\nAnd?\r\n/reset\r\nHi\r\n/exit\r\nUnheard".encode("utf-16")
    first, second, again = run("chat", folder, "--max-new-tokens=12", "--json", stdin=turns).results
    assert first["text"] == again["text"] == reply(folder, ("user", "Hi"))
    assert second["text"] == reply(folder, ("user", "Hi"), ("assistant", first["text"]), ("user", "And?"))
    assert second["reused_tokens"] >= first["prompt_tokens"]


def test_a_chat_shows_a_thought_apart_and_doctor_its_syntax(run, tmp_path):
    folder = scripted.saved(tmp_path)  # its template opens a thought, which a random model never ends
    [result] = run("chat", folder, "--max-new-tokens=5", "--json", stdin=b"Hi").results
    done = run("chat", folder, "--max-new-tokens=5", stdin=b"Hi")
    assert result["thought"] and result["text"] == "" and done.out == "\n" and done.err
    assert re.search(
        "thoughts.*<think>.*tool calls.*<function=the_function>", run("doctor", folder).out, re.DOTALL
    )


def test_a_terminal_is_shown_control_characters_as_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output.write("a\x1b[2J\tb\n")
    assert capsys.readouterr().out == "a\\x1b[2J\tb\n"


def test_what_cache_warms_a_later_command_finds_until_it_is_cleared(run, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPASS_HOME", str(tmp_path / "home"))
    given = f"--cache-dir={tmp_path}", "--json"
    system = f"--system={'Be brief. ' * 20}"

    def files():
        return {name: store["files"] for name, store in run("cache", "stats", *given).results[0].items()}

    assert run("cache", "warm", folder, system, *given).results[0]["disk_bytes"]
    assert files() == {"kv": 4, "plans": 1, "checks": 2, "trials": 0, "weights": 0, "bases": 0}
    assert (
        run("generate", folder, "Hi", system, "--max-new-tokens=1", *given).results[0]["reused_tokens"] > 200
    )
    assert run("cache", "clear", folder, "--kv=int8", *given).results[0]["kv"]["files"] == 0
    assert run("cache", "clear", "--home", *given).results[0]["kv"]["files"] > 0
    assert not any(files().values())
    assert (tmp_path / "stdin").exists()


def test_clear_removes_the_tokens_that_a_killed_writer_has_left(run, tmp_path):
    (left := tmp_path / "kvpass-kv" / "unfinished").parent.mkdir()
    left.write_bytes(b"KVPASSKV")
    assert run("cache", "clear", "--cache-dir", tmp_path).status == 0 and not left.exists()


def test_verify_exits_with_its_verdict(run, folder, monkeypatch):
    [verdict] = run("verify", folder, "--max-new-tokens=3", "--json").results
    assert verdict["ok"]
    monkeypatch.setitem(kvpass.quality.verification.MAX_WEIGHT_DIVERGENCE, "int8", 0)
    done = run("verify", folder, "--max-new-tokens=3", "--weights=int8", "-f-", stdin=b"A prompt")
    assert (done.status, "FAILED" in done.out, "'A prompt'" in done.out) == (1, True, True)


@pytest.mark.filterwarnings("ignore::kvpass.FallbackWarning")
def test_verify_and_bench_fail_for_a_model_that_falls_back(run, tmp_path, monkeypatch):
    monkeypatch.setattr("kvpass.cli.bench._measure", lambda _, job: bench_worker.measure(**job))
    saved = tiny.saved_for_chat(tmp_path / "saved", is_causal=False)
    verified, measured = run("verify", saved, "--max-new-tokens=2"), run("bench", saved)
    assert verified.status == 1 and "FAILED (nothing ran on kvpass" in verified.out
    assert measured.status == 1 and not measured.out and "not causal" in measured.err


def test_bench_says_what_chunks_and_the_codec_cost(run, folder, monkeypatch):
    monkeypatch.setattr("kvpass.cli.bench._measure", lambda _, job: bench_worker.measure(**job))
    trial = "--rounds=1", "--new-tokens=2", "--prompt-tokens=200"
    done = run("bench", folder, *trial, "--reuse=chunks", "--recompute=0.2", "--cache-codec=compact")
    assert 'reuse="chunks": KL divergence' in done.out and 'cache_codec="compact": KL divergence' in done.out


def test_bench_takes_no_perplexity_from_the_original_code(run, folder, monkeypatch):
    monkeypatch.setattr("kvpass.cli.bench._measure", lambda _, job: bench_worker.measure(**job))
    trial = "--rounds=1", "--new-tokens=2", "--prompt-tokens=8"
    done = run("bench", folder, *trial, "--kv=int8", f"--cache-memory={3 * tiny.BLOCK_BYTES}")
    assert done.status == 1 and "Raise cache_memory" in done.err


@pytest.mark.parametrize("command", ["generate MODEL Hi", "bench MODEL", "doctor", "verify MODEL"])
def test_an_old_transformers_is_named_with_the_version_that_is_needed(run, command, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    done = run(*command.split())
    assert done.status == 1 and "needs transformers 5.17 or later, but 4.57.1 is installed" in done.err


def test_quantize_writes_the_same_checkpoint_from_a_text_however_it_was_saved(run, folder, tmp_path):
    for name, text in {
        "clean": b"One line\nand another\n",
        "windows": "\r\nOne line\r\n\r\nand another".encode("utf-16"),
    }.items():
        assert run("quantize", folder, "--out", tmp_path / name, "--text=-", "--json", stdin=text).results[0][
            "weight_bytes"
        ]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("clean", "windows")}) == 1
    assert run("generate", tmp_path / "clean", "Hi", "--max-new-tokens=2", "--json").results[0]["accelerated"]


def test_doctor_names_what_is_wrong_and_its_remedy(run, folder, tmp_path, monkeypatch):
    def findings(*arguments):
        done = run("doctor", *arguments, "--json")
        return done.status, {check["name"]: check for check in json.loads(done.out)["checks"]}

    status, found = findings(folder, "--cache-memory=64KiB")
    assert (status, found["compiles"]["status"], found["fits"]["status"]) == (0, "ok", "ok")
    assert "room for 128 tokens" in found["KV cache"]["detail"]
    assert "--cache-memory" in found["KV cache"]["remedy"]
    assert (
        "original code"
        in findings(tiny.saved_for_chat(tmp_path / "both-ways", is_causal=False))[1]["compiles"]["detail"]
    )
    assert findings(tmp_path / "nowhere")[0] == 1
    monkeypatch.setattr(checks, "free_memory", lambda device: 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    status, found = findings(folder)
    assert (
        status,
        "--weights int4" in found["fits"]["remedy"],
        "--threads" in found["threads"]["remedy"],
    ) == (1, True, True)


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_bench_measures_both_sides_and_draws_them(run, folder, tmp_path, monkeypatch, in_process):
    if in_process:
        monkeypatch.setattr("kvpass.cli.bench._measure", lambda _, job: bench_worker.measure(**job))
    command = "bench", folder, "--rounds=1", "--new-tokens=4", "--perplexity-tokens=200"
    [result] = run(*command, "--kv=int2", "--json", "--plot", tmp_path / "bench.png").results
    ours, theirs = result["kvpass"], result["transformers"]
    assert all(
        side[key] > 0
        for side in (ours, theirs)
        for key in ("ttft_cold_s", "ttft_warm_s", "tokens_per_s", "memory_bytes")
    )
    assert ours["perplexity"] != pytest.approx(theirs["perplexity"], rel=1e-4)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert run(*command, "--text=-", stdin=b"Some text").out.splitlines()[-1].split()[-1] in (
        "+0.00%",
        "-0.00%",
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate", "Missing argument"),
        ("generate MODEL Hi --kvv int8", "No such option"),
        ("generate MODEL Hi --kv int5", "Valid values"),
        ("generate MODEL Hi --temperature inf", "finite"),
        ("generate MODEL Hi --device nowhere", "--device"),
        ("generate MODEL Hi --cache-memory 1", "Raise cache_memory"),
        ("generate MODEL Hi --batch x.jsonl", "Leave out PROMPT"),
        ("generate MODEL", "Standard input is empty"),
        ("generate /no/such/model Hi", "no file or folder"),
        ("bench MODEL --plot a.gif", ".png"),
        ("cache warm MODEL Hi", "--cache-dir"),
        ("cache clear", "--cache-dir"),
        ("cache stats --cache-dir /no/such/folder", "no folder"),
        ("serve MODEL --port TAKEN", "--port"),
        ("serve MODEL --port 0 --api-key=", "key is empty"),
        ("serve MODEL --port 0 --max-body lots", "not a size"),
        ("serve MODEL --port 0 --cache-memory 64KiB --max-context 500", "room for a context of 128"),
    ],
)
def test_an_error_is_one_line_and_a_status(run, folder, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        known = {"MODEL": folder, "TAKEN": taken.getsockname()[1]}
        done = run(*(known.get(word, word) for word in arguments.split()))
    assert (done.status > 0, done.out, done.err.count("\n")) == (True, "", 1)
    assert done.err.startswith("kvpass: error: ")
    assert cause in done.err
