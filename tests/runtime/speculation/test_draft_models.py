"""How a draft model is given, and refused."""

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM

import kvpass

import tiny

pytestmark = pytest.mark.usefixtures("cheap_nodes")
INPUTS = tiny.prompts(20)


def tokens_a_step(optimized, baseline, **settings):
    assert torch.equal(
        optimized.generate(**INPUTS, max_new_tokens=60, **settings),
        baseline.generate(**INPUTS, max_new_tokens=60),
    )
    assert kvpass.report(optimized).last.accelerated
    return kvpass.report(optimized).last.tokens_per_step


def saved(folder, model, words=None):
    model.save_pretrained(folder)
    if words is not None:
        Tokenizer(WordLevel({f"{words}{i}": i for i in range(120)})).save(str(folder / "tokenizer.json"))
    return folder


def hooked():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("form", ["object", "optimized", "text", "path"])
def test_a_draft_model_is_an_object_or_a_folder(tmp_path, form):
    draft, folder = tiny.model(), saved(tmp_path, tiny.model())
    speculate = {"object": draft, "text": str(folder), "path": folder}.get(form) or kvpass.optimize(draft)
    optimized, baseline = tiny.model(), tiny.model()
    state = torch.get_rng_state()
    kvpass.optimize(optimized, speculate=speculate, strict=True)
    assert torch.equal(state, torch.get_rng_state())
    assert tokens_a_step(optimized, baseline) > 4


@pytest.mark.parametrize("speculate", ["auto", "off"])
def test_assistant_model_drafts_for_that_call_and_is_compiled_once(speculate, monkeypatch):
    optimized, baseline = tiny.pair(options={"speculate": speculate, "strict": True})
    assistant = tiny.model()
    assert tokens_a_step(optimized, baseline, assistant_model=assistant) > 4
    monkeypatch.setattr("kvpass.hf.draft_models.compile_model", None)
    assert tokens_a_step(optimized, baseline, assistant_model=assistant) > 4
    assert (tokens_a_step(optimized, baseline) == 1) is (speculate == "off")


def test_prompt_lookup_is_served():
    optimized, baseline = tiny.pair(options={"strict": True})
    tokens_a_step(optimized, baseline, prompt_lookup_num_tokens=3)


def test_a_draft_model_whose_weights_change_is_followed():
    draft = tiny.model(seed=1)
    optimized, baseline = tiny.pair(options={"speculate": draft})
    assert tokens_a_step(optimized, baseline) < 2
    draft.load_state_dict(baseline.state_dict())
    kvpass.cache(optimized).clear()
    assert tokens_a_step(optimized, baseline) > 4


def test_a_draft_model_goes_on_after_its_cache_is_rebuilt():
    optimized, baseline = tiny.pair(options={"speculate": tiny.model(seed=1)})

    def as_in_a_fork(ids, scores):
        optimized.generate.speculation._draft.engine()._forget_other_threads()
        return scores

    tokens_a_step(optimized, baseline, logits_processor=[as_in_a_fork])


def test_a_draft_model_that_runs_out_of_positions_is_left_behind():
    optimized, baseline = tiny.pair(options={"speculate": tiny.model("gpt2", max_position_embeddings=30)})
    tokens_a_step(optimized, baseline)


@pytest.mark.parametrize("size", [tiny.VOCABULARY - 10, tiny.VOCABULARY + 100])
def test_tables_may_be_padded_differently_where_the_tokenizers_agree(tmp_path, size):
    target = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "target", tiny.model(), "w"))
    draft = tiny.model()
    draft.resize_token_embeddings(size, mean_resizing=False)
    kvpass.optimize(target, speculate=saved(tmp_path / "draft", draft, "w"))
    assert tokens_a_step(target, tiny.model()) > 1


def test_a_vocabulary_of_the_same_size_may_still_be_another(tmp_path):
    target = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "target", tiny.model(), "w"))
    with pytest.raises(kvpass.KVPassError, match=r"another vocabulary.*other ids"):
        kvpass.optimize(target, speculate=saved(tmp_path / "draft", tiny.model(), "x"))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (
            lambda folder: tiny.model(vocab_size=200),
            r"another vocabulary \(200 tokens, against the model's 131",
        ),
        (lambda folder: hooked(), "cannot be compiled: the module 'lm_head' has a forward hook"),
        (lambda folder: torch.nn.Linear(2, 2), "A draft needs a transformers causal language model"),
        (lambda folder: folder, "could not be loaded as a draft model"),
        (lambda folder: folder / "missing", "Valid values: 'auto', 'ngram', 'off', 'self', a draft model"),
        *(
            (lambda folder, v=value: v, "Valid values: 'auto'")
            for value in ("on", "", True, None, 4, ["auto"])
        ),
    ],
)
def test_a_draft_that_cannot_serve_is_refused_by_optimize(tmp_path, make, complaint):
    optimized, baseline = tiny.pair()
    before = optimized.generate
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.optimize(optimized, speculate=make(tmp_path))
    assert optimized.generate is before
    tiny.assert_parity(optimized, baseline, INPUTS)


def test_an_assistant_with_another_vocabulary_is_refused_unless_it_has_a_tokenizer():
    optimized, baseline = tiny.pair()
    assistant = tiny.model(vocab_size=200)
    with pytest.raises(kvpass.KVPassError, match="assistant_model needs a transformers causal"):
        optimized.generate(**INPUTS, assistant_model="a/name")
    with pytest.raises(kvpass.KVPassError, match=r"another vocabulary.*assistant_model"):
        optimized.generate(**INPUTS, assistant_model=assistant)
    with pytest.warns(kvpass.FallbackWarning, match=r"another vocabulary.*goes on without it"):
        tokens_a_step(optimized, baseline, assistant_model=assistant, assistant_tokenizer=object())


def test_a_call_goes_on_without_an_assistant_that_cannot_be_compiled():
    optimized, baseline = tiny.pair()
    with pytest.warns(kvpass.FallbackWarning, match=r"forward hook.*goes on without it"):
        tokens_a_step(optimized, baseline, assistant_model=hooked())
    with pytest.raises(kvpass.KVPassError, match=r"strict=True.*forward hook"):
        kvpass.optimize(optimized, strict=True).generate(**INPUTS, assistant_model=hooked())
