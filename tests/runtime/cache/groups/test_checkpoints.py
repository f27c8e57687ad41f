"""Where a recurrent layer's states are kept, and for how long."""

import logging
import random
import time

import hybrids
import pytest
import torch

import kvpass
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.tiers import block_file
from kvpass.runtime.request import Request
from kvpass.runtime.texts import warm

import fake_model
import tiny


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def chat(engine, prompt, reply=()):
    """Returns how many of the prompt's tokens were reused."""
    with engine.serving([request := Request(list(prompt))]):
        engine.run([request])
        for token in reply:
            request.tokens.append(token)
            engine.run([request])
        assert fake_model.text_seen(engine, request) == request.tokens
    return request.reuse.tokens


def states(engine):
    return len(engine.lookup.cache.recurrent.checkpoints.of)


@pytest.mark.parametrize("windows", [(), (0,)])
@pytest.mark.parametrize("replaced", [0, 5, 70, 200, 380])
def test_a_text_that_parts_near_the_end_computes_at_most_two_blocks_again(windows, replaced):
    for prompt, reply in ((3000, 0), (40, 900)):
        engine, first = fake_model.engine(windows=windows, recurs=True), text(prompt + reply)
        chat(engine, first[:prompt], first[prompt:])
        assert states(engine) <= 10
        known = len(first) - replaced
        assert 0 <= known - chat(engine, first[:known] + text(30, seed=1)) < 2 * BLOCK_SIZE


def test_a_prompts_end_outlasts_a_long_reply_that_the_template_drops():
    engine, prompt = fake_model.engine(recurs=True), text(1030)
    chat(engine, prompt, text(1500, seed=1))
    assert chat(engine, prompt[:-9] + text(50, seed=2)) == 960


def test_a_third_text_goes_on_from_where_two_have_parted():
    engine, common = fake_model.engine(recurs=True), text(460)
    reused = [chat(engine, common + text(1500, seed)) for seed in (1, 2, 3)]
    assert reused[1] < reused[2] == 448


def test_a_batch_computes_its_common_prefix_once():
    engine, common = fake_model.engine(recurs=True), text(330)
    engine.run(requests := [Request(common + text(100, seed)) for seed in range(1, 5)])
    assert [request.reuse.tokens for request in requests] == [0, 320, 320, 320]


def test_a_hundred_chats_stay_within_the_limit_and_the_latest_go_on():
    limit = 30 * (10 * fake_model.EXACT_BYTES + 4 * fake_model.STATE_BYTES)
    engine, texts = fake_model.engine(limit, recurs=True), [text(600, seed) for seed in range(100)]
    for own in texts:
        chat(engine, own[:590], own[590:])
        assert engine.lookup.cache.budget.used_bytes <= limit
    assert {chat(engine, [*own, 1, 2]) for own in texts[-25:]} == {576}


def test_with_room_for_one_state_nothing_piles_up():
    engine = fake_model.engine(fake_model.STATE_BYTES, windows=(), recurs=True)
    for seed in range(20):
        chat(engine, text(300, seed))
    assert len(list(engine.lookup.cache.index)) <= 4


def test_a_pinned_texts_state_is_not_evicted():
    engine, pinned = fake_model.engine(60, recurs=True), text(140)
    warm(engine, pinned, None, pin=True)
    for seed in range(1, 9):
        chat(engine, text(300, seed))
    assert chat(engine, [*pinned, 1]) == 128


def filled(limit):
    engine = fake_model.engine(limit, recurs=True)
    for seed in range(100, 130):
        chat(engine, text(500, seed))
    return engine


@pytest.mark.parametrize("question", [20, 100, 300])
def test_a_full_cache_makes_room_for_a_second_question(question):
    engine, document = filled(500), text(3000)
    chat(engine, document + text(question, seed=1), text(150, seed=2))
    assert 3000 - chat(engine, document + text(20, seed=3)) < 2 * BLOCK_SIZE


def test_a_running_prompts_state_outlasts_other_traffic():
    engine, prompt = filled(500), text(3000)
    with engine.serving([request := Request(prompt.copy())]):
        engine.run([request])
        for seed in range(200, 230):
            chat(engine, text(200, seed))
    chat(engine, text(200, seed=1))
    assert chat(engine, prompt[:-4] + text(30, seed=2)) == 2944


@pytest.mark.parametrize(("shared", "reused"), [(1022, 960), (700, 0)])
def test_a_prompt_that_parts_from_a_pin_needs_no_second_copy_of_it(shared, reused):
    engine, pinned = fake_model.engine(110, recurs=True), text(1027)
    warm(engine, pinned, None, pin=True)
    for seed in range(1, 9):
        chat(engine, text(200, seed))
    assert chat(engine, pinned[:shared] + text(20, seed=9)) == reused


def test_a_pin_that_could_keep_no_state_is_refused():
    engine = fake_model.engine(3 * fake_model.EXACT_BYTES + 9, recurs=True)
    with pytest.raises(kvpass.KVPassError, match="two recurrent states"):
        warm(engine, text(140), None, pin=True)
    assert chat(engine, text(140)) == 0


@pytest.mark.parametrize("kind", hybrids.FEW)
def test_clearing_memory_waits_until_states_are_written(kind, tmp_path, monkeypatch):
    model, write = kvpass.optimize(hybrids.model(kind), cache_dir=tmp_path), block_file.write
    monkeypatch.setattr(block_file, "write", lambda *args, **named: (time.sleep(0.05), write(*args, **named)))
    expected = tiny.answer(model, tiny.text(70))[1]
    kvpass.cache(model).clear(disk=False)
    kvpass.cache(model).flush()
    assert torch.equal(tiny.answer(model, tiny.text(70))[1], expected) and tiny.reuse_of(model).disk_tokens


def test_an_interrupted_step_costs_only_a_recomputation(monkeypatch):
    model, cold = hybrids.warm_and_cold(options={"speculate": "off"})
    engine, request, run = model.generate.current_engine(), Request(tiny.text(100)), CpuProgram.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    engine.run([request])
    request.tokens.append(5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuProgram, "run", interrupted)
        engine.run([request])
    engine.run([request])
    assert torch.equal(request.logits, tiny.answer(cold, request.tokens, new=1)[1])


@pytest.mark.parametrize("kind", hybrids.FEW)
def test_states_on_disk_serve_another_process_and_a_damaged_one_is_passed_over(kind, tmp_path, caplog):
    def started():
        return kvpass.optimize(hybrids.model(kind), cache_dir=tmp_path, strict=True)

    first, prompt = started(), tiny.text(270)
    expected = tiny.answer(first, prompt)[1]
    kvpass.cache(first).flush()
    size, stats = kvpass.report(first).state_bytes, kvpass.cache(first).stats()
    assert (
        stats.states == 3 and stats.state_bytes == 3 * size <= stats.memory_bytes and "states" in str(stats)
    )
    second = started()
    assert torch.equal(tiny.answer(second, prompt)[1], expected)
    assert tiny.reuse_of(second).disk_tokens == tiny.reuse_of(second).tokens == 256
    tiny.answer(second, prompt)
    assert (tiny.reuse_of(second).disk_tokens, tiny.reuse_of(second).tokens) == (0, 256)

    kvpass.cache(second).flush()
    tokens = torch.tensor(prompt[192:256], dtype=torch.int32).numpy().tobytes()
    [last] = (path for path in tmp_path.rglob("*--*.kv") if tokens in path.read_bytes())
    last.write_bytes(last.read_bytes()[:-99] + bytes(99))
    third = started()
    with caplog.at_level(logging.WARNING):
        assert torch.equal(tiny.answer(third, prompt)[1], expected)
    assert tiny.reuse_of(third).tokens == 192 and "is damaged" in caplog.text
    assert kvpass.cache(third).stats().disk_errors == 1
    kvpass.cache(third).clear()
    assert not list(tmp_path.rglob("*.kv"))


def test_a_state_whose_kv_is_gone_is_not_used(tmp_path):
    first, cold = hybrids.warm_and_cold(options={"cache_dir": tmp_path})
    tiny.answer(first, prompt := tiny.text(270))
    kvpass.cache(first).flush()
    tokens = torch.tensor(prompt[192:256], dtype=torch.int32).numpy().tobytes()
    [kv] = (path for path in tmp_path.rglob("*.kv") if "--" not in path.name and tokens in path.read_bytes())
    kv.unlink()
    second = kvpass.optimize(hybrids.model(), cache_dir=tmp_path)
    assert torch.equal(tiny.answer(second, prompt)[1], tiny.answer(cold, prompt)[1])
    assert tiny.reuse_of(second).tokens == 192


def test_states_that_a_gpu_evicts_come_back_from_host_memory(monkeypatch):
    monkeypatch.setattr("kvpass.runtime.setup._has_own_memory", lambda device: True)
    model, cold = hybrids.warm_and_cold(options={"cache_memory": "160KiB", "speculate": "off"})
    for seed in range(5):
        tiny.answer(model, tiny.text(140, seed))
    assert kvpass.cache(model).stats().evicted_blocks
    assert torch.equal(*(tiny.answer(made, tiny.text(140))[1] for made in (model, cold)))
    assert tiny.reuse_of(model).tokens == 128
