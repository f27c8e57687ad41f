"""`kvpass.KVCache`, alone and under unoptimized models."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvpass
from kvpass import KVCache, KVPassError
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

import tiny
from tiny import KV_FORMATS


def entries(tokens, batch=1):
    return torch.randn(batch, 2, tokens, 16), torch.randn(batch, 2, tokens, 16)


def generate(model, inputs, cache, **settings):
    return tiny.detailed(model, inputs, **{CACHE_ARGUMENT: cache}, **settings)


@pytest.mark.parametrize("kv", KV_FORMATS)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["append", "write", "crop", "clone"]), st.integers(0, 150), st.floats(0, 1)
        ),
        max_size=8,
    )
)
def test_it_holds_what_plain_tensors_would_and_clones_keep_theirs(kv, actions):
    cache, expected, clones = KVCache(1, 2000, 2, 16, kv=kv), torch.stack(entries(0)), []
    for action, count, share in actions:
        position = int(share * cache.length) if action == "write" else cache.length
        if action == "crop":
            cache.crop(-count)
            expected = expected[..., : max(0, position - count), :]
        elif action == "clone":
            clones.append((cache.clone(), torch.stack(cache.read(0))))
        else:
            new = torch.stack(entries(count))
            cache.write(0, position, *new) if action == "write" else cache.append(0, *new)
            expected = torch.cat([expected[..., :position, :], new, expected[..., position + count :, :]], -2)
            new.zero_()  # the cache has a copy
        assert cache.length == cache.get_seq_length() == 2000 - cache.remaining == expected.shape[-2]
        tolerance = {None: 0, "int8": 0.05, "int4": 0.9}[kv]
        torch.testing.assert_close(torch.stack(cache.read(0)), expected, rtol=0, atol=tolerance)
    assert all(torch.equal(torch.stack(clone.read(0)), held) for clone, held in clones)


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_reading_stores_nothing_and_returns_copies(kv):
    cache, old, new = KVCache(2, 200, 2, 16, kv=kv), entries(200, batch=3), entries(5, batch=3)
    cache.append(1, *old)
    held = torch.stack(cache.read(1))
    assert torch.equal(torch.stack(cache.read_with(1, *new)), torch.cat([held, torch.stack(new)], -2))
    for length in (0, 10, 64, 100, 200):
        assert torch.equal(torch.stack(cache.read(1, length)), held[..., :length, :])
        cache.read(1, length)[0].zero_()
    assert (cache.length, cache.max_length, cache.remaining, cache.is_full) == (200, 200, 0, True)
    assert cache.read(0)[0].shape == (1, 2, 0, 16)
    cache.reset()
    assert (cache.length, cache.nbytes, cache.is_full, len(cache)) == (0, 0, False, 2)
    cache.append(0, *entries(1))


def test_a_cut_or_write_in_a_sealed_block_changes_no_other_block():
    cache, exact = KVCache(kv="int4"), entries(300)
    cache.append(0, *exact)
    held = cache.read(0)[0]
    is_exact = (held == exact[0]).all(-1)[0, 0]
    assert is_exact[:64].all() and is_exact[256:].all() and not is_exact[64:256].any()
    assert cache.nbytes < 0.5 * sum(x.nbytes for x in exact)

    cache.write(0, 130, *entries(3))
    assert torch.equal(cache.read(0)[0][:, :, :128], held[:, :, :128])
    assert torch.equal(cache.read(0)[0][:, :, 192:], held[:, :, 192:])
    cache.truncate(100)
    cache.append(0, *(new := entries(1)))
    assert torch.equal(cache.read(0)[0], torch.cat([held[:, :, :100], new[0]], 2))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda cache: cache.append(0, *entries(7)), "11 tokens, but its max_length is 10"),
        (lambda cache: cache.write(0, 5, *entries(1)), "position to be a whole number from 0 to 4"),
        (lambda cache: cache.write(0, -1, *entries(1)), "position"),
        (lambda cache: cache.append(2, *entries(1)), "layer to be a whole number from 0 to 1"),
        (lambda cache: cache.read(0, 5), "length to be a whole number from 0 to 4"),
        (lambda cache: cache.append(0, *entries(1, batch=2)), r"expects the shape \[1, 2, 1, 16\]"),
        (lambda cache: cache.append(0, entries(1)[0], entries(2)[1]), "expects the shape"),
        (lambda cache: cache.append(0, *torch.ones(2, 1, 3, 1, 16)), r"\[batch, 2, tokens, 16\]"),
        (lambda cache: cache.append(0, *torch.ones(2, 1, 2, 1, 16, dtype=int)), "float tensor"),
        (lambda cache: cache.read_with(0, [1.0], None), "but are list"),
        (lambda cache: cache.crop(2), r"truncate\(2\)"),
        (lambda cache: cache.truncate(-1), "at least 0"),
        (lambda _: KVCache(0), "layers"),
        (lambda _: KVCache(2, 1.5), "max_length"),
        (lambda _: KVCache(kv="int5"), "Valid values: None, 'int8', 'int4'"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_changes_nothing(mistake, complaint):
    cache, held = KVCache(2, 10, 2, 16), entries(4)
    cache.append(0, *held)
    with pytest.raises(KVPassError, match=complaint):
        mistake(cache)
    assert all(map(torch.equal, cache.read(0), held))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_an_unoptimized_model_answers_as_with_its_own_cache(kind, settings):
    model = tiny.model(kind, **{"sliding_window": 20} if kind == "gemma2" else {})
    inputs = tiny.prompts(125, 60)
    ours, theirs = generate(model, inputs, KVCache(), **settings), tiny.detailed(model, inputs, **settings)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_token_by_token_it_rounds_as_an_optimized_model_does(kv):
    optimized, baseline = tiny.pair(options={"kv": kv}, initializer_range=0.1)
    inputs = tiny.batch([tiny.text(100)])
    ours = generate(baseline, inputs, KVCache(kv=kv), max_new_tokens=120)
    ids = ours.sequences[0].tolist()
    theirs = tiny.answer(optimized, ids[:-1], new=1)[1]
    torch.testing.assert_close(ours.logits[-1], theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kv", KV_FORMATS)
@pytest.mark.parametrize("duplicate", [KVCache.clone, copy.deepcopy])
def test_a_prefix_can_be_branched_from_with_beams_and_assistants(kv, duplicate):
    model, prefix = tiny.model(dtype=torch.bfloat16, initializer_range=0.1), KVCache(2, 400, 2, 16, kv=kv)
    with torch.no_grad():
        model(torch.tensor([tiny.text(190)]), **{CACHE_ARGUMENT: prefix})
    inputs = tiny.batch([[*tiny.text(190), 5]])
    first, second = (generate(model, inputs, duplicate(prefix)) for _ in range(2))
    assert torch.equal(torch.cat(first.logits), torch.cat(second.logits))

    assisted = generate(model, inputs, KVCache(kv=kv), prompt_lookup_num_tokens=3)
    assert tiny.cache_of(assisted).length == 202
    (wide := duplicate(prefix)).batch_repeat_interleave(2)
    assert generate(model, inputs, wide, num_beams=2).sequences.shape == (1, 203)
    assert prefix.length == 190 and prefix.read(0)[0].dtype == torch.bfloat16


def test_an_optimized_model_takes_it_on_its_original_code():
    optimized, baseline = tiny.pair()
    with pytest.warns(kvpass.FallbackWarning, match="the call passes"):
        ours = generate(optimized, tiny.prompts(9), KVCache())
    assert torch.equal(ours.sequences, tiny.detailed(baseline, tiny.prompts(9)).sequences)
