"""What only a GPU can show. The tests marked `triton` run there too."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvpass
from kvpass.kernels.step import Step
from kvpass.runtime.scoring import score

import tiny

pytestmark = pytest.mark.gpu
STRICT = {"strict": True}
# Wide enough for every size of tile, and for sums in parts.
REAL = {
    "hidden_size": 1024,
    "intermediate_size": 4352,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "initializer_range": 0.05,
}


def real(dtype=torch.bfloat16, **options):
    return kvpass.optimize(tiny.model(dtype=dtype, device="cuda", **REAL), **STRICT, **options)


def on_gpu(inputs):
    return {name: value.cuda() for name, value in inputs.items()}


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "phi3", "gpt_neox", "cohere", "stablelm", "gemma3_text", "opt"]
)
def test_a_model_on_a_gpu_picks_triton_and_gives_the_baselines_tokens(kind):
    optimized, baseline = tiny.pair(kind, options=STRICT, device="cuda")
    tiny.assert_parity(optimized, baseline, tiny.prompts(300, 70, 1))
    assert kvpass.report(optimized).backend == "triton"


def test_the_torch_backend_runs_there_too():
    tiny.assert_parity(*tiny.pair(options={"backend": "torch"}, device="cuda"), tiny.prompts(70, 3))


def test_a_seed_draws_the_baselines_text_and_leaves_the_generator_alike():
    texts, states = [], []
    for model in tiny.pair(options=STRICT, device="cuda"):
        torch.manual_seed(5)
        texts.append(model.generate(**on_gpu(tiny.prompts(9, 4)), do_sample=True, max_new_tokens=30))
        states.append(torch.cuda.get_rng_state())
    assert torch.equal(*texts) and torch.equal(*states)


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"kv": "int4"},
        {"kv": "int8"},
        {"weights": "int4"},
    ],
    ids=str,
)
def test_a_tokens_bits_are_the_same_in_any_step(options):
    model, prompt = real(**options), tiny.text(600)
    text, alone = tiny.answer(model, prompt, new=50)
    assert torch.equal(score(model.generate.current_engine(), text)[599:-1], alone)
    assert torch.equal(tiny.answer(model, prompt, new=50)[1], alone)
    assert tiny.reuse_of(model).tokens >= 576 and kvpass.report(model).last.steps < 25
    for chunk in (3, 20, 100):
        assert torch.equal(
            tiny.answer(model, prompt, new=2, prefill_chunk_size=chunk, cache_salt=str(chunk))[1], alone[:2]
        )
    others = [tiny.text(5 + 9 * seed, seed) for seed in range(1, 40)]
    among = tiny.logits(model, tiny.batch([*others, prompt]), cache_salt="batch", use_cache=False)
    assert torch.equal(among[-1], alone[:12])


def test_verify_passes():
    assert kvpass.verify(real(), tiny.tokenizer(), max_new_tokens=8).ok


def test_a_step_is_one_graph_and_does_not_wait_for_the_device():
    decoder = real().generate.current_engine().decoder
    step = Step([5], [300], [1], [[0] * 5], [0], [[0] * 5])
    with torch.inference_mode():
        decoder(step)
        torch.cuda._sleep(1 << 31)
        decoder(step)
        assert not torch.cuda.current_stream().query()
    [known] = decoder.backend._program._ranges.values()
    assert all(replay.graph for replay in known.replays.values())


def test_a_token_costs_one_wait_for_the_device():
    model, inputs = real(speculate="off"), on_gpu(tiny.prompts(9))

    def waits(tokens):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                model.generate(**inputs, max_new_tokens=tokens, eos_token_id=tiny.VOCABULARY + 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    waits(30)
    assert waits(30) - waits(10) == 20


def test_evicted_blocks_come_back_from_pinned_memory_and_then_from_disk(tmp_path):
    options = {"cache_memory": 4 * tiny.BLOCK_BYTES, "cache_dir": tmp_path}
    model, _ = tiny.pair(options=STRICT | options, device="cuda")
    _, cold = tiny.answer(model, tiny.text(200))
    for others, from_disk in ((2, 0), (12, 199)):
        for seed in range(others):
            tiny.answer(model, tiny.text(200, seed + others))
        kvpass.cache(model).flush()
        assert torch.equal(tiny.answer(model, tiny.text(200))[1], cold)
        assert (tiny.reuse_of(model).tokens, tiny.reuse_of(model).disk_tokens) == (199, from_disk)
    assert all(
        block.is_pinned() for [block] in model.generate.current_engine().lookup.tiers[0]._copies.values()
    )


def test_threads_on_streams_of_their_own_get_the_same_bits_while_another_samples():
    model, reference, done = real(), real(), threading.Event()
    prompts = [tiny.text(40 + 70 * seed, seed) for seed in range(4)]

    def answer(prompt):
        with torch.cuda.stream(torch.cuda.Stream()):
            return tiny.answer(model, prompt, new=40)[1].cpu()

    def sample():
        while not done.wait(0.001):
            torch.rand(4, device="cuda")

    with ThreadPoolExecutor(5) as pool:
        sampling = pool.submit(sample)
        try:
            answers = list(pool.map(answer, prompts))
        finally:
            done.set()
        sampling.result()
    for prompt, logits in zip(prompts, answers, strict=True):
        assert torch.equal(logits, tiny.answer(reference, prompt, new=40)[1].cpu())


def test_a_packed_model_that_moves_to_the_gpu_moves_to_its_kernels():
    model = kvpass.optimize(tiny.model(tie_word_embeddings=True), weights="int8", **STRICT).cuda()
    tiny.assert_near(model, kvpass.restore(copy.deepcopy(model)), 0.05)
    assert kvpass.report(model).backend == "triton"


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("draft", ["self", "another"])
def test_a_draft_model_changes_no_token(draft):
    speculate = "self" if draft == "self" else tiny.model(device="cuda", seed=1)
    optimized, baseline = tiny.pair(options=STRICT | {"speculate": speculate}, device="cuda")
    tiny.assert_parity(optimized, baseline, tiny.prompts(30), max_new_tokens=40)
