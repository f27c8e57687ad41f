"""The engine and its cache, on blocks that hold token ids, against a simple model of what they should do."""

from collections import Counter
from contextlib import suppress
from os.path import commonprefix
from types import SimpleNamespace

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvpass.errors import KVPassError
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.pool import Block
from kvpass.runtime.cache.prefix import Prefix
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.stream_order import StreamOrder
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.ranks import ALONE
from kvpass.runtime.request import Request
from kvpass.runtime.scheduler import STEP_TOKENS
from kvpass.runtime.speculation.growing_tree import GrowingTree

# Runs of few kinds and lengths, so that texts often begin alike and part on or beside a block's edge.
RUNS = st.tuples(st.integers(0, 1), st.sampled_from([1, 9, 31, 63, 64, 130]))
TEXTS = st.lists(RUNS, min_size=1, max_size=4).map(lambda runs: [t for t, n in runs for _ in range(n)])
GUESSES = st.lists(st.dictionaries(st.integers(0, 1), st.floats(0.1, 1), min_size=1), max_size=8)
SALTS = st.sampled_from([None, None, "a"])


class Storage:
    """A slot holds the whole text up to its token, which is what real KV depends on."""

    order = StreamOrder(torch.device("cpu"))

    def __init__(self, quantised):
        self.block_bytes = {False: 4, True: int(quantised)}
        self.slots = {}

    def reserve(self, extent, limit_bytes=None):
        pass

    def discard(self, block):
        self.slots.pop(block, None)

    def copy(self, source, target):
        self.slots[target] = dict(self.slots[source])

    def move_slots(self, block, moves):
        self.slots[block] |= {target: self.slots[block][source] for target, source in moves.items()}


class Decoder:
    vocabulary, ranks, step_tokens = 2, ALONE, STEP_TOKENS
    positions = SimpleNamespace(end=10_000)

    def __init__(self, storage):
        self.storage = storage
        self.texts = []

    def __call__(self, step, times):
        """A row's logits are the number in `texts` of what its query saw."""
        slots, first = self.storage.slots, len(self.texts)
        for (rows, exact), sealed in zip(step.sequences(), step.sealed_blocks, strict=True):
            for row in range(rows.start, rows.stop):
                position = step.positions[row]
                own, slot = divmod(step.slots[row] if step.parents[row] >= 0 else position, BLOCK_SIZE)
                before = step.slots_read_by(row)[-2] if step.parents[row] >= 0 else position - 1
                text = b""
                for index in range(before // BLOCK_SIZE + 1):
                    is_sealed = self.storage.block_bytes[True] > 0 and 0 < index < own
                    block = Block((sealed if is_sealed else exact)[index], is_sealed)
                    longer = slots[block][min(before - index * BLOCK_SIZE, BLOCK_SIZE - 1)]
                    assert longer.startswith(text)
                    text = longer
                self.texts.append(text + bytes([step.token_ids[row]]))
                slots.setdefault(Block(exact[own], False), {})[slot] = self.texts[-1]
                if self.storage.block_bytes[True] and own and position % BLOCK_SIZE == BLOCK_SIZE - 1:
                    slots[Block(sealed[own], True)] = dict(slots[Block(exact[own], False)])
        return torch.tensor([first + row for row in step.wanted]).view(-1, 1)


class Cache(RuleBasedStateMachine):
    @initialize(quantised=st.booleans(), limit=st.sampled_from([12, 25, 60, 10**6]))
    def start(self, quantised, limit):
        self.storage, self.limit, self.quantised = Storage(quantised), limit, quantised
        self.cache = PrefixCache(self.storage, limit, b"model")
        self.engine = Engine(Decoder(self.storage), self.cache)
        self.running, self.pins, self.computed = [], set(), set()

    def run(self, requests, drafts=None):
        try:
            if not self.engine.follow(requests):
                self.engine.run(requests, drafts=drafts)
        except KVPassError:
            assert self.limit < 10**6
            self.engine.release(requests)
            self.running = [request for request in self.running if request not in requests]
            raise
        for request in requests:
            assert self.engine.decoder.texts[request.logits] == bytes(request.tokens)
            self.computed.add((request.salt, bytes(request.tokens)))

    @rule(texts=st.lists(TEXTS, min_size=1, max_size=3), salt=SALTS, chunk=st.sampled_from([None, 50]))
    def begin(self, texts, salt, chunk):
        def common(text, known):
            return max((len(commonprefix([bytes(text[:-1]), t])) for s, t in known if s == salt), default=0)

        requests = [Request(text, chunk, salt) for text in texts]
        most = common(texts[0], self.computed)
        least = most if self.limit == 10**6 else common(texts[0], self.pins)
        self.running += requests
        with suppress(KVPassError):
            self.run(requests)
            assert (least // BLOCK_SIZE * BLOCK_SIZE if self.quantised else least) <= requests[0].reuse.tokens
            assert requests[0].reuse.tokens <= most or self.limit < 10**6

    @precondition(lambda self: self.running)
    @rule(data=st.data(), more=RUNS)
    def go_on(self, data, more):
        request = data.draw(st.sampled_from(self.running))
        request.tokens += [more[0]] * more[1]
        with suppress(KVPassError):
            self.run([request])

    @precondition(lambda self: self.running)
    @rule(data=st.data(), guesses=GUESSES, tokens=st.lists(st.integers(0, 1), min_size=1, max_size=6))
    def speculate(self, data, guesses, tokens):
        request = data.draw(st.sampled_from(self.running))
        with suppress(KVPassError):
            for token in tokens:
                request.tokens.append(token)
                tree = GrowingTree(request, trust=1, deepest=99, vocabulary=2)
                for chances in guesses:
                    tree.offer(chances)
                    if not tree.grow():
                        break
                self.run([request], {request: tree.draft(99)})
        # Only now can other requests find the tokens that it took from the draft.
        with self.engine.exclusive() as cache:
            cache.settle(request)

    @precondition(lambda self: self.running)
    @rule(data=st.data(), pin=st.sampled_from([False, False, False, True]))
    def finish(self, data, pin):
        request = self.running.pop(data.draw(st.integers(0, len(self.running) - 1)))
        pin = pin and not request.pending
        self.engine.warm(request, pin) if pin else self.engine.release([request])
        self.pins |= {(request.salt, bytes(request.tokens))} if pin else set()

    @rule()
    def finish_all(self):
        self.engine.release(self.running)
        self.running = []

    @precondition(lambda self: self.pins)
    @rule(data=st.data())
    def unpin(self, data):
        self.pins.remove(pin := data.draw(st.sampled_from(sorted(self.pins, key=repr))))
        assert self.cache.unpin(list(pin[1]), pin[0])

    @precondition(lambda self: len(self.computed) > 4)
    @rule(clear=st.booleans())
    def reset(self, clear):
        # What was not yet listed is lost either way.
        if clear:
            self.engine.clear()
            self.pins, self.computed = set(), set()
        else:
            self.finish_all()
            self.cache.repair()

    @invariant()
    def each_block_has_one_owner_and_the_budget_holds(self):
        entries, budget = list(self.cache.index), self.cache.budget
        own = [b for r in self.running for b in (*r.blocks[len(r.entries) :], *r.open_blocks)]
        owners = Counter([*own, *(entry.block for entry in entries)])
        assert set(owners.values()) <= {1} and owners.keys() >= self.storage.slots.keys()
        assert budget.pool.bytes_of(owners) == budget.pool.used_bytes <= self.limit
        assert self.cache.index.idle_bytes == budget.pool.bytes_of(e.block for e in entries if not e.holders)
        if not self.running and not self.pins:
            assert budget.held_bytes == 0

    @invariant()
    def no_entry_has_lost_its_parent(self):
        known = {Prefix.empty(b"model", salt) for salt in (None, "a")} | {e.prefix for e in self.cache.index}
        assert all(entry.parent in known for entry in self.cache.index)


TestCache = Cache.TestCase
TestCache.settings = settings(max_examples=150, stateful_step_count=30)
