import asyncio

import pytest
import torch
from transformers import GenerationConfig
from transformers.generation.continuous_batching import RequestStatus

import kvpass

import tiny
from batches import PROMPTS, STRICT, alone, small


def reply(manager, prompt, **settings):
    return manager.get_result(manager.add_request(prompt, max_new_tokens=6, **settings), timeout=60)


@pytest.mark.usefixtures("cheap_nodes")
def test_a_stream_has_the_results_of_transformers_also_where_drafts_are_right():
    streams = []
    for made in tiny.pair(options=STRICT):
        with made.continuous_batching_context_manager(continuous_batching_config=small()) as manager:
            for _ in range(2):
                name = manager.add_request(PROMPTS[0], max_new_tokens=20, streaming=True)
                streams.append(
                    [(r.request_id, r.generated_tokens, r.status) for r in manager.request_id_iter(name)]
                )
        assert not manager.is_running()
    assert streams[:2] == streams[2:]


def test_stopping_finishes_all_requests_but_the_cancelled():
    model, baseline = tiny.pair(options=STRICT)
    manager = model.init_continuous_batching(None, small(max_requests_per_batch=1))
    endless, unstarted = (manager.add_request([5], streaming=True) for _ in range(2))
    names = manager.add_requests(PROMPTS, max_new_tokens=6)
    with pytest.raises(kvpass.KVPassError, match="another id"):
        manager.add_request([5], endless)
    assert manager.get_result() is None
    manager.start()
    manager.cancel_request(unstarted)
    manager.get_result(endless)
    manager.cancel_request(endless)
    assert not any(result.is_finished() for result in manager.request_id_iter(endless))
    manager.stop()
    assert manager.add_request([5]) is None
    assert {r.request_id: r.generated_tokens for r in manager} == dict(
        zip(names, alone(baseline, PROMPTS), strict=True)
    )
    assert model.generate.batcher(1).budget.held_bytes == 0
    assert kvpass.report(model).last.new_tokens == 6


def test_a_hard_stop_fails_what_is_left_and_the_manager_can_start_again():
    model = kvpass.optimize(tiny.model(), strict=True)
    with model.continuous_batching_context_manager() as manager:
        manager.add_requests(PROMPTS)
        manager.stop(hard_stop=True)
        assert [result.status for result in manager] == [RequestStatus.FAILED] * len(PROMPTS)
        assert model.generate.batcher(1).budget.held_bytes == 0
        manager.start()
        assert reply(manager, [5]).status == RequestStatus.FINISHED


def test_a_new_request_is_answered_by_the_model_as_it_is_now():
    model, baseline = tiny.pair()
    with model.continuous_batching_context_manager() as manager:

        def assert_right():
            assert [reply(manager, PROMPTS[0]).generated_tokens] == alone(baseline, PROMPTS[:1])

        assert_right()
        for made in (model, baseline):
            made.model.layers[0].self_attn.k_proj.weight.data.neg_()
        assert_right()
        for made in (model, baseline):
            made.generation_config = GenerationConfig(suppress_tokens=list(range(60)))
        assert_right()
        for made in (model, baseline):
            made.lm_head.register_forward_hook(lambda module, inputs, output: -output)
        with pytest.warns(kvpass.FallbackWarning, match="hook"):
            assert_right()
        kvpass.restore(model)
        assert_right()


def test_strict_fails_the_requests_of_a_model_that_can_no_longer_be_served():
    model = kvpass.optimize(tiny.model(), strict=True)
    with model.continuous_batching_context_manager() as manager:
        with model.lm_head.register_forward_hook(lambda *_: None):
            assert "strict=True" in reply(manager, [5]).error
        assert reply(manager, [5]).error is None


def test_after_a_pause_a_running_request_goes_on_with_the_new_weights():
    model, baseline = tiny.pair(options=STRICT)
    with model.continuous_batching_context_manager() as manager:
        name = manager.add_request(PROMPTS[0], streaming=True)
        so_far = manager.get_result(name).generated_tokens
        with manager.pause():
            while result := manager.get_result(name, timeout=0):
                so_far = result.generated_tokens
            for made in (model, baseline):
                made.model.layers[0].self_attn.k_proj.weight.data.neg_()
            with pytest.raises(RuntimeError, match="paused"):
                manager.stop()
        later = [manager.get_result(name).generated_tokens[-1] for _ in range(6)]
        manager.cancel_request(name)
    assert [later] == alone(baseline, [PROMPTS[0] + so_far])


def test_a_request_may_have_its_own_sampling_ends_and_salt():
    model, baseline = tiny.pair(options=STRICT)
    [greedy] = alone(baseline, PROMPTS[:1])
    config, batching = GenerationConfig(do_sample=True, temperature=9.0), small(per_request_processors=True)
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:
        assert reply(manager, PROMPTS[0]).generated_tokens != greedy
        assert reply(manager, PROMPTS[0], top_k=1, cache_salt="a").generated_tokens == greedy
        assert kvpass.report(model).last.reused_tokens == 0
        assert reply(manager, PROMPTS[0], top_k=1, eos_token_id=greedy[0]).generated_tokens == greedy[:1]
        assert "sets min_p" in reply(manager, [5], min_p=0.5).error
        assert "temperature" in reply(manager, [5], temperature=-1.0).error


def test_a_handler_gets_the_results_on_its_event_loop():
    async def streamed(manager):
        results = asyncio.Queue()
        manager.register_result_handler("own", results.put_nowait)
        manager.add_request(torch.tensor([5]), "own", 3, streaming=True)
        return [(await results.get()).is_finished() for _ in range(3)]

    with kvpass.optimize(tiny.model(), strict=True).continuous_batching_context_manager() as manager:
        assert asyncio.run(streamed(manager)) == [False, False, True]
    assert manager.get_result() is None
