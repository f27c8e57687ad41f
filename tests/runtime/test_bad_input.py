"""Bad input, interruptions and concurrency: a clear error, nothing lost, and the next call works."""

import errno
import gc
import itertools
import mmap
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers.generation import BaseStreamer

import kvpass
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.native_backend import NativeBackend
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

import tiny


def held_bytes(optimized):
    with optimized.generate.current_engine().exclusive() as cache:
        return cache.budget.held_bytes


def assert_recovered(optimized, baseline):
    assert held_bytes(optimized) == 0
    tiny.assert_parity(optimized, baseline, tiny.prompts(9), max_new_tokens=6)


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long)}, "empty"),
        ({"input_ids": torch.tensor([[]])}, "empty"),
        ({"inputs": torch.zeros(0, 4, dtype=torch.long)}, "empty"),
        (
            {"input_ids": torch.tensor([[4, 5], [0, 0]]), "attention_mask": torch.tensor([[1, 1], [0, 0]])},
            "empty",
        ),
        ({"input_ids": torch.tensor([[4, tiny.VOCABULARY]])}, "131 is outside the model's vocabulary"),
        ({"input_ids": torch.tensor([[-1, 4]])}, "-1 is outside the model's vocabulary"),
        ({"input_ids": torch.tensor([[2**40]])}, "outside the model's vocabulary"),
        ({"input_ids": torch.tensor([4, 5])}, r"\[batch, length\]"),
        ({"input_ids": torch.tensor([[4.0]])}, "integer tensor"),
        ({"inputs": "Hello"}, "tokenizer"),
    ],
)
def test_a_bad_prompt_gets_a_clear_error(inputs, complaint):
    optimized, baseline = tiny.pair()
    with pytest.raises(kvpass.KVPassError, match=complaint):
        optimized.generate(**inputs, max_new_tokens=3)
    assert_recovered(optimized, baseline)


@pytest.mark.parametrize("backend", ["generic", "torch"])
@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_a_learned_position_table_is_served_to_its_last_row_and_no_further(kind, backend):
    optimized, baseline = tiny.pair(
        kind, options={"backend": backend}, max_position_embeddings=300, initializer_range=0.1
    )
    tiny.assert_parity(optimized, baseline, tiny.prompts(295), max_new_tokens=6)
    for length, new in [(301, 1), (295, 7)]:
        with pytest.raises(kvpass.KVPassError, match=r"301 tokens.*position table holds only 300"):
            optimized.generate(**tiny.prompts(length), max_new_tokens=new)
    assert_recovered(optimized, baseline)


def test_rotary_positions_may_pass_the_configs_maximum():
    tiny.assert_parity(*tiny.pair(max_position_embeddings=16), tiny.prompts(14))


@pytest.mark.parametrize(("length", "new"), [(129, 1), (120, 10)])
def test_a_call_beyond_cache_memory_is_told_what_it_needs(length, new):
    optimized, baseline = tiny.pair(options={"cache_memory": "64KiB"})
    tiny.assert_parity(optimized, baseline, tiny.prompts(120), max_new_tokens=9)
    with pytest.raises(kvpass.KVPassError, match=r"need 96 KiB of KV cache, but cache_memory is 64 KiB"):
        optimized.generate(**tiny.prompts(length), max_new_tokens=new)
    assert_recovered(optimized, baseline)


@pytest.mark.parametrize("failing_call", [1, 2, 3, 5])
def test_running_out_of_memory_is_a_clear_error(monkeypatch, failing_call):
    optimized, baseline = tiny.pair()
    real, calls = torch.empty, []

    def scarce(*shape, **kwargs):
        calls.append(shape)
        return real(2**60, dtype=torch.uint8) if len(calls) == failing_call else real(*shape, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(kvpass.KVPassError, match="out of memory"):
        patch.setattr(torch, "empty", scarce)
        optimized.generate(**tiny.prompts(200), max_new_tokens=3)
    assert_recovered(optimized, baseline)


class Failing(BaseStreamer):
    def __init__(self, error):
        self.error, self.puts = error, 0

    def put(self, value):
        self.puts += 1
        if self.puts == 3:
            raise self.error


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, ValueError])
def test_an_exception_from_a_streamer_comes_through_as_it_is(error):
    optimized, baseline = tiny.pair()
    with pytest.raises(error):
        optimized.generate(**tiny.prompts(70), max_new_tokens=9, streamer=Failing(error))
    assert_recovered(optimized, baseline)


@pytest.mark.parametrize("owner", [CpuProgram, NativeBackend])
@pytest.mark.parametrize("nth", range(1, 10))
def test_ctrl_c_while_tensors_are_being_swapped_leaves_nothing_half_bound(monkeypatch, owner, nth):
    optimized, baseline = tiny.pair()
    real, calls = owner.bind, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == nth:
            raise KeyboardInterrupt
        real(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, "bind", interrupted)
        optimized.generate(**tiny.prompts(300, *[1] * 8), max_new_tokens=3)
    ours, theirs = (
        tiny.detailed(model, tiny.prompts(2), max_new_tokens=2) for model in (optimized, baseline)
    )
    torch.testing.assert_close(*(output[CACHE_ARGUMENT].layers[0].keys for output in (ours, theirs)))
    assert_recovered(optimized, baseline)


@pytest.mark.parametrize("kv", [pytest.param(None, marks=pytest.mark.slow), "int4"])
def test_ctrl_c_at_any_line_of_the_caches_bookkeeping_loses_no_block_and_no_pin(kv, tmp_path):
    options = {"kv": kv, "cache_memory": 11 * tiny.BLOCK_BYTES, "cache_dir": tmp_path}
    warm, cold = tiny.warm_and_cold(options=options)
    kvpass.cache(warm).warm(pinned := tiny.text(70, seed=9), pin=True)
    prompts = [[*pinned, 2], *(tiny.text(100) + tiny.text(170, seed) for seed in range(3))]
    expected = [tiny.answer(cold, prompt)[1] for prompt in prompts]

    def interrupt(frame, event, _):
        if "runtime/cache" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return interrupt

    interruptions, tracer = 0, sys.gettrace()
    for nth in range(0, 1500, 7):
        lines, turn = itertools.count(), nth % len(prompts)
        sys.settrace(interrupt)
        try:
            tiny.answer(warm, prompts[turn] + tiny.text(30, seed=nth))
        except KeyboardInterrupt:
            interruptions += 1
        finally:
            sys.settrace(tracer)
        assert held_bytes(warm) == kvpass.cache(warm).stats().pinned_bytes == 2 * tiny.BLOCK_BYTES
        assert torch.equal(tiny.answer(warm, prompts[turn - 1])[1], expected[turn - 1])
    assert interruptions > 50


def test_with_few_addresses_to_spare_storage_grows_by_copying(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    optimized, baseline = tiny.pair()
    for length in (60, 250, 700):
        tiny.assert_parity(optimized, baseline, tiny.batch([tiny.text(length)]))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_threads_that_generate_at_once_each_get_their_own_answer(backend):
    optimized, _ = tiny.pair(options={"backend": backend})
    work = [tiny.prompts(1 + 37 * seed % 200, 5, seed=seed) for seed in range(16)]

    def generate(inputs):
        return optimized.generate(**inputs, max_new_tokens=20, prefill_chunk_size=30)

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(generate, work))
    assert all(map(torch.equal, together, map(generate, work)))
    assert held_bytes(optimized) == 0


@pytest.mark.slow
def test_a_thousand_calls_neither_recompile_nor_grow(captures, monkeypatch):
    monkeypatch.setattr("kvpass.runtime.cache.index.MAX_GHOSTS", 16)
    optimized, _ = tiny.pair(options={"cache_memory": 16 * tiny.BLOCK_BYTES})
    engine = optimized.generate.current_engine()
    lengths = torch.randint(1, 200, (1000, 2)).tolist()

    def memory_after(calls):
        for pair in calls:
            optimized.generate(**tiny.prompts(*pair, seed=sum(pair)), max_new_tokens=1 + pair[0] % 3)
        gc.collect()
        return psutil.Process().memory_info().rss

    start = memory_after([(200, 200), *lengths[:200]])
    assert memory_after(lengths[200:800]) - start < 2 << 20
    tracemalloc.start()
    # The first reading is of tables that are rewritten all the time, so only the second shows growth.
    memory_after(lengths[800:850])
    before, _ = tracemalloc.get_traced_memory()
    memory_after(lengths[850:])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept - before < 25_000
    assert len(captures) == 1 and optimized.generate.current_engine() is engine


def test_the_rows_of_a_step_share_one_reading_of_the_free_memory(monkeypatch):
    (optimized, _), readings = tiny.pair(), []
    monkeypatch.setattr("kvpass.runtime.cache.budget.free_memory", lambda _: readings.append(1) or 1 << 30)
    optimized.generate(**tiny.prompts(*[5] * 20), max_new_tokens=1)
    assert len(readings) == 1


def test_the_default_cache_memory_follows_what_is_free_now(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kvpass.runtime.cache.budget.free_memory", lambda device: 64 << 10)
        optimized, baseline = tiny.pair()
        with pytest.raises(kvpass.KVPassError, match=r"32 KiB \(by default, half of the free memory\)"):
            optimized.generate(**tiny.prompts(100), max_new_tokens=1)
    tiny.assert_parity(optimized, baseline, tiny.prompts(100))
