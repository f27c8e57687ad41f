"""Runs the manual's examples, and follows its links."""

import re
import shlex
from pathlib import Path

import peft
import pytest
import torch
import vision
from transformers import AutoModelForCausalLM

import kvpass
from kvpass.cli import main
from kvpass.compiler import compile as compiler
from kvpass.hf import speculation as speculation_setup
from kvpass.runtime.setup import _Tiers

import tiny
import tiny_gguf
from serving import KEY, Server

ROOT = Path(__file__).parents[1]
PAGES = [
    path.relative_to(ROOT).as_posix() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
]
FOR_USERS = [page for page in PAGES if not page.startswith("docs/internals/")]
SERVING = "docs/guides/serving.md", "docs/guides/agents.md"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

real_model = [pytest.mark.real_model, pytest.mark.xdist_group("real_model")]


def snippets(language, page, model=SMOL):
    text = re.sub(r"HuggingFaceTB/SmolLM[\w.-]+", model, (ROOT / page).read_text("utf-8"))
    text = text if model == SMOL else re.sub(r"HuggingFaceTB/SmolVLM[\w.-]+", f"{model}/vision", text)
    return [code for kind, code in CODE.findall(text) if kind == language]


def commands(page, model=SMOL):
    """The arguments of each `kvpass` command on the page."""
    lines = "".join(snippets("sh", page, model)).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("kvpass ")]


def defined_in(page, name):
    exec(next(code for code in snippets("python", page) if f"class {name}" in code), names := {})
    return names[name]


@pytest.fixture(scope="module")
def tiny_chat_model(tmp_path_factory):
    folder, tokenizer = tiny.saved_for_chat(tmp_path_factory.mktemp("chat")), tiny.byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    vision.saved_for_chat(folder / "vision")
    return folder.as_posix()


@pytest.fixture(params=["tiny", pytest.param("real", marks=[pytest.mark.slow, *real_model])])
def model(request):
    """What stands in for the models that the pages name."""
    return SMOL if request.param == "real" else request.getfixturevalue("tiny_chat_model")


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """Works in a folder with the files that the pages take the reader to have."""
    monkeypatch.chdir(tmp_path)
    tiny_gguf.write(tmp_path / "model-Q4_K_M.gguf", tiny_gguf.llama())
    Path("manual.txt").write_text("To reset the kettle, hold its button for five seconds.\n")
    Path("prompts.jsonl").write_text(*snippets("json", "docs/guides/command-line.md"))
    vision.picture().save("photo.jpg")
    Path("typed").write_text("What is the capital of France?\n")
    with Path("typed").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        yield


def save_adapters(page, model):
    for name in set(re.findall(r"my-[\w-]*adapter", (ROOT / page).read_text("utf-8"))):
        settings = peft.LoraConfig(init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings).save_pretrained(name)


def run(arguments):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert not ending.value.code, arguments


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", CODE.sub("", path.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    path = ROOT / page
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE.sub("", path.read_text("utf-8"))):
        file, _, anchor = link.partition("#")
        yield (path.parent / file).resolve() if file else path, anchor


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_has_every_page():
    indexed = {file for file, _ in links("docs/README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - indexed == {ROOT / "docs/README.md"}


def test_every_page_that_the_source_names_exists():
    patterns = "kvpass/**/*.py", "kvpass/**/*.h", "kvpass/**/*.cpp", "benchmarks/*.py"
    source = "".join(path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern))
    assert set(re.findall(r"docs/[\w/-]+\.md", source)) <= set(PAGES)


@pytest.mark.real_model
@pytest.mark.xdist_group("real_model")
def test_the_readme_answers_on_a_real_model(readers_files, capsys):
    exec("".join(snippets("python", "README.md")), {})
    assert re.search("Newton.*tokens/s", capsys.readouterr().out, re.DOTALL)
    run(next(arguments for arguments in commands("README.md") if arguments[0] == "chat"))
    assert "Paris" in capsys.readouterr().out


# The pages announce these two warnings. Any other fallback is an error.
@pytest.mark.filterwarnings("ignore:.*no launcher:kvpass.FallbackWarning")
@pytest.mark.filterwarnings("ignore:.*output_hidden_states:kvpass.FallbackWarning")
@pytest.mark.parametrize(
    "page", [page for page in FOR_USERS if snippets("python", page) and page not in SERVING]
)
def test_a_pages_python_runs_from_top_to_bottom(page, model, readers_files):
    save_adapters(page, model)
    exec("".join(snippets("python", page, model)), {})


@pytest.mark.parametrize("page", [page for page in FOR_USERS if commands(page)])
def test_a_pages_commands_succeed(page, model, readers_files):
    save_adapters(page, model)
    for arguments in commands(page, model):
        # The server has its own test. `bench` starts two processes, and tests/cli runs it.
        if arguments[0] not in ("serve", "bench") and ("cuda" not in arguments or torch.cuda.is_available()):
            run(arguments)


def test_the_serving_guides_reach_their_server(model):
    [[_, *arguments]] = commands(SERVING[0], model)
    with Server(*arguments) as server:
        for page in reversed(SERVING):
            program = "".join(snippets("python", page)).replace("http://127.0.0.1:8000/v1", server.url)
            exec(program.replace("unused", KEY), names := {})
            names["client"].close()
    assert names["reply"].usage.completion_tokens > 0


def test_the_example_of_a_pass_runs_and_changes_no_answer(monkeypatch, captures, capsys):
    passes = defined_in("docs/internals/compiler.md", "SwapFactors"), *compiler.DECODER_PASSES
    monkeypatch.setattr(compiler, "DECODER_PASSES", passes)
    monkeypatch.setenv("KVPASS_DEBUG", "graphs")
    model, ids = tiny.model(), torch.tensor([tiny.text(9)])
    expected = model.generate(ids, max_new_tokens=9)
    assert torch.equal(kvpass.optimize(model, strict=True).generate(ids, max_new_tokens=9), expected)
    before, after = capsys.readouterr().err.split("====")[2:5:2]
    assert before != after


def test_a_pass_that_fails_is_named_in_the_debug_output(monkeypatch, captures, capsys):
    class Broken(defined_in("docs/internals/compiler.md", "SwapFactors")):
        def rewrite(self, node):
            raise KeyError("val")

    monkeypatch.setattr(compiler, "DECODER_PASSES", (Broken,))
    monkeypatch.setenv("KVPASS_DEBUG", "fallbacks")
    with pytest.raises(kvpass.KVPassError, match="could not compile"):
        kvpass.optimize(tiny.model(), strict=True)
    assert "KeyError: 'val' (in Broken)" in capsys.readouterr().err


def test_the_example_of_a_tier_gives_an_evicted_text_back(monkeypatch):
    attic = defined_in("docs/internals/adding-a-tier.md", "Attic")
    monkeypatch.setattr(
        "kvpass.runtime.setup._tiers", lambda decoder, *_: _Tiers(b"", [attic(decoder.kv)], [])
    )
    model = kvpass.optimize(tiny.model(), cache_memory=4 * tiny.BLOCK_BYTES)
    first, _, again = (tiny.answer(model, tiny.text(250, seed))[1] for seed in (0, 1, 0))
    assert torch.equal(first, again) and tiny.reuse_of(model).tokens == 192


def test_the_example_of_a_drafter_saves_steps_on_a_text_that_counts(monkeypatch, cheap_nodes):
    drafters = [defined_in("docs/internals/speculation.md", "CountUp")()]
    monkeypatch.setattr(speculation_setup, "default_drafters", lambda: drafters)
    model = kvpass.optimize(tiny.model(), strict=True)
    counting = {"prefix_allowed_tokens_fn": lambda row, ids: [int(ids[-1]) + 1], "max_new_tokens": 40}
    assert model.generate(torch.tensor([[10]]), **counting).tolist() == [list(range(10, 51))]
    assert kvpass.report(model).last.steps < 20
