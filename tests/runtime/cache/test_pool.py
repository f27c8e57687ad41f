from hypothesis import given
from hypothesis import strategies as st

from kvpass.runtime.cache.pool import NULL_BLOCK, BlockPool


@given(st.lists(st.integers(-4, 9), max_size=60))
def test_no_block_has_two_owners_and_the_pool_grows_only_when_full(actions):
    pool, owners, most_used = BlockPool(), [], 0
    for action in actions:
        if action >= 0:
            owners.append([pool.allocate() for _ in range(action)])
        elif owners:
            for block in owners.pop(action % len(owners)):
                pool.release(block)
        held = [block for blocks in owners for block in blocks]
        most_used = max(most_used, len(held))
        assert len(set(held) - {NULL_BLOCK}) == len(held) == pool.used
        assert pool.extent == most_used + 1 and all(block <= most_used for block in held)
