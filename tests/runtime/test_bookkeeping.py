"""The pool and the scheduler, without a model."""

from hypothesis import given
from hypothesis import strategies as st

from kvpass.runtime.cache.pool import BlockPool
from kvpass.runtime.request import Request
from kvpass.runtime.scheduler import STEP_TOKENS, Scheduler


@given(st.lists(st.integers(-4, 9), max_size=60))
def test_no_block_has_two_owners_and_the_pool_grows_only_when_full(actions):
    pool, owners, most_used = BlockPool({False: 1, True: 0}), [], 0
    for action in actions:
        if action >= 0:
            owners.append([pool.allocate(sealed=False) for _ in range(action)])
        elif owners:
            for block in owners.pop(action % len(owners)):
                pool.release(block)
        held = [block for blocks in owners for block in blocks]
        most_used = max(most_used, len(held))
        assert len(set(held)) == len(held) == pool.used_bytes
        assert pool.extent[False] == most_used and all(block.number < most_used for block in held)


@given(st.lists(st.tuples(st.integers(1, 1200), st.sampled_from([None, 50, 9999])), min_size=1, max_size=6))
def test_every_token_is_scheduled_once_in_order_and_only_the_last_is_wanted(shapes):
    scheduler = Scheduler()
    requests = [
        Request([1000 * n + i for i in range(length)], chunk) for n, (length, chunk) in enumerate(shapes)
    ]
    seen = {request: [] for request in requests}
    for request in requests:
        scheduler.admit(request)
    finished = []
    while any(request.pending for request in requests):
        batch = scheduler.next_batch()
        step = batch.step()
        assert 0 < len(step.token_ids) <= STEP_TOKENS
        assert [step.token_ids[row] for row in step.wanted] == [
            request.tokens[-1] for request in batch.finishing
        ]
        for (rows, _), (request, end) in zip(step.sequences(), batch.ends, strict=True):
            assert end - request.computed <= (request.chunk or STEP_TOKENS)
            seen[request] += zip(step.positions[rows], step.token_ids[rows], strict=True)
            request.computed = end
        finished += batch.finishing
    assert all(seen[request] == list(enumerate(request.tokens)) for request in requests)
    assert len(finished) == len(requests)


def test_a_long_prompt_does_not_stall_a_decoding_request():
    scheduler, decoding = Scheduler(), Request([1, 2, 3], computed=2)
    scheduler.admit(Request([0] * 5000))
    scheduler.admit(decoding)
    assert scheduler.next_batch().finishing == {decoding: 1}
