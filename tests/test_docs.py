"""Runs the README's snippets, on the smallest model of their family, and the guides' examples."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import kvpass
from kvpass.cli import main
from kvpass.compiler import compile as compiler
from kvpass.hf import speculation as speculation_setup

import tiny
import tiny_gguf
from serving import Server

pytestmark = pytest.mark.xdist_group("real_model")


def snippets(language, page="README.md"):
    text = (Path(__file__).parents[1] / page).read_text("utf-8").replace("360M-Instruct", "135M-Instruct")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def defined_in(page, name):
    exec(next(code for code in snippets("python", page) if f"class {name}" in code), names := {})
    return names[name]


COMMANDS = [shlex.split(line, comments=True) for snippet in snippets("sh") for line in snippet.splitlines()]


def arguments_of(command):
    return next(words[2:] for words in COMMANDS if words[:2] == ["kvpass", command])


@pytest.mark.real_model
def test_the_python_snippets_run_one_after_another(tmp_path, monkeypatch, capsys):
    program = "".join(snippets("python"))
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r'"(\S+\.gguf)"', program):
        tiny_gguf.write(tmp_path / name, tiny_gguf.llama())
    exec(program, {})
    assert re.search("Newton.*tokens/s", capsys.readouterr().out, re.DOTALL)


@pytest.mark.real_model
def test_the_chat_command_answers(tmp_path, monkeypatch, capsys):
    (typed := tmp_path / "typed").write_text("What is the capital of France?\n")
    with typed.open() as stdin, pytest.raises(SystemExit) as ending:
        monkeypatch.setattr("sys.stdin", stdin)
        main(["chat", *arguments_of("chat")])
    assert not ending.value.code and "Paris" in capsys.readouterr().out


@pytest.mark.real_model
def test_the_serve_command_answers():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with Server(*arguments_of("serve")) as server:
        reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=12, seed=0)
    assert "Paris" in reply.choices[0].message.content


def test_no_other_command_goes_untried():
    """`make test-package` installs the project and runs the demo."""
    tried = {"make demo", "make test", "pip install", "kvpass chat", "kvpass serve"}
    assert {" ".join(words[:2]) for words in COMMANDS} == tried


def test_the_example_of_a_pass_runs_and_changes_no_answer(monkeypatch, captures, capsys):
    passes = defined_in("docs/architecture.md", "SwapFactors"), *compiler.DECODER_PASSES
    monkeypatch.setattr(compiler, "DECODER_PASSES", passes)
    monkeypatch.setenv("KVPASS_DEBUG", "graphs")
    model, ids = tiny.model(), torch.tensor([tiny.text(9)])
    expected = model.generate(ids, max_new_tokens=9)
    assert torch.equal(kvpass.optimize(model, strict=True).generate(ids, max_new_tokens=9), expected)
    before, after = capsys.readouterr().err.split("====")[2:5:2]
    assert before != after


def test_a_pass_that_fails_is_named(monkeypatch, captures):
    class Broken(defined_in("docs/architecture.md", "SwapFactors")):
        def rewrite(self, node):
            raise KeyError("val")

    monkeypatch.setattr(compiler, "DECODER_PASSES", (Broken,))
    with pytest.raises(kvpass.KVPassError, match=r"KeyError: 'val' \(in Broken\)"):
        kvpass.optimize(tiny.model(), strict=True)


def test_the_example_of_a_drafter_saves_steps_on_a_text_that_counts(monkeypatch, cheap_nodes):
    drafters = [defined_in("docs/speculation.md", "CountUp")()]
    monkeypatch.setattr(speculation_setup, "drafters_without_a_model", lambda: drafters)
    model = kvpass.optimize(tiny.model(), strict=True)
    counting = {"prefix_allowed_tokens_fn": lambda row, ids: [int(ids[-1]) + 1], "max_new_tokens": 40}
    assert model.generate(torch.tensor([[10]]), **counting).tolist() == [list(range(10, 51))]
    assert kvpass.report(model).last.steps < 20
