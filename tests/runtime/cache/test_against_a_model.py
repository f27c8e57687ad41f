"""The engine and its cache, on blocks that hold token ids, against a simple model of what they should do."""

from collections import Counter
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvpass.errors import OutOfRoom
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.capacity import fits_alone
from kvpass.runtime.cache.prefix import Prefix
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.draft_tree import DraftTree
from kvpass.runtime.texts import warm
from kvpass.system.prefixes import common_length

import fake_model

# Runs of few kinds and lengths, so that texts often begin alike and part on or beside a block's edge.
RUNS = st.tuples(st.integers(0, 1), st.sampled_from([1, 9, 31, 63, 64, 130]))
TEXTS = st.lists(RUNS, min_size=1, max_size=4).map(lambda runs: [t for t, n in runs for _ in range(n)])
GUESSES = st.lists(st.dictionaries(st.integers(0, 1), st.floats(0.1, 1), min_size=1), max_size=8)
SALTS = st.sampled_from([None, None, "a"])


class Guesses:
    reads_hidden = False

    def __init__(self, guesses):
        self.guesses = guesses

    def propose(self, requests):
        [request] = requests
        tree = DraftTree(request, confidence=1, deepest=99, vocabulary=2)
        for probabilities in self.guesses:
            tree.offer(probabilities)
            if not tree.grow():
                break
        return [tree.draft(99)]

    def observe(self, *_, **__):
        pass

    finish = observe


class Cache(RuleBasedStateMachine):
    @initialize(
        quantised=st.booleans(),
        limit=st.sampled_from([12, 25, 60, 10**6]),
        windows=st.sampled_from([(0,), (0,), (70,), (40, 0), (130, 20)]),
        gives_back=st.booleans(),
        recurs=st.sampled_from([None, None, "too", "too", "alone"]),
    )
    def start(self, quantised, limit, windows, gives_back, recurs):
        windows, self.recurs = () if recurs == "alone" else windows, bool(recurs)
        self.limit, self.quantised = limit * (len(windows) + self.recurs), quantised and bool(windows)
        self.engine = fake_model.engine(self.limit, self.quantised, windows, self.recurs)
        self.cache = self.engine.lookup.cache
        self.cache.storage.gives_back = gives_back
        self.is_ample, self.slides = limit == 10**6, any(windows)
        self.running, self.pins, self.computed, self.guessed = [], set(), set(), set()

    def run(self, requests):
        try:
            self.engine.run(requests)
        except OutOfRoom:
            assert self.pins or not all(fits_alone(self.cache, r, len(r.tokens)) for r in requests)
            self.engine.remove(requests)
            self.running = [request for request in self.running if request not in requests]
            self.computed |= {(request.salt, bytes(request.tokens)) for request in requests}
            raise
        for request in requests:
            assert fake_model.text_seen(self.engine, request) == request.tokens
            self.computed.add((request.salt, bytes(request.tokens)))

    @rule(texts=st.lists(TEXTS, min_size=1, max_size=3), salt=SALTS, chunk=st.sampled_from([None, 50]))
    def begin(self, texts, salt, chunk):
        def common(text, known):
            return max((common_length(bytes(text[:-1]), t) for s, t in known if s == salt), default=0)

        requests = [Request(text, salt, max_step_tokens=chunk) for text in texts]
        most = common(texts[0], self.computed)
        least = most if self.is_ample else 0 if self.slides else common(texts[0], self.pins)
        if self.recurs:  # these texts are too short for wider gaps
            least = most - 127 if self.is_ample else 0
        self.running += requests
        with suppress(OutOfRoom):
            self.run(requests)
            assert (least // BLOCK_SIZE * BLOCK_SIZE if self.quantised else least) <= requests[0].reuse.tokens
            assert requests[0].reuse.tokens <= max(most, common(texts[0], self.guessed)) or not self.is_ample

    @precondition(lambda self: self.running)
    @rule(data=st.data(), more=RUNS)
    def go_on(self, data, more):
        request = data.draw(st.sampled_from(self.running))
        request.tokens += [more[0]] * more[1]
        with suppress(OutOfRoom):
            self.run([request])

    @precondition(lambda self: self.running)
    @rule(data=st.data(), guesses=GUESSES, tokens=st.lists(st.integers(0, 1), min_size=1, max_size=6))
    def speculate(self, data, guesses, tokens):
        request = data.draw(st.sampled_from(self.running))
        request.proposer = Guesses(guesses)
        with suppress(OutOfRoom):
            for token in tokens:
                request.tokens.append(token)
                self.run([request])
        request.proposer = None
        # Only now can other requests find the tokens that it took from the draft.
        with self.engine.exclusive() as cache:
            cache.keep_draft(request)

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def fork(self, data):
        parent = data.draw(st.sampled_from(self.running))
        with self.engine.exclusive() as cache:
            if (
                parent in cache.sequences
                and not parent.pending
                and cache.fork(parent, child := parent.twin())
            ):
                self.running.append(child)

    @precondition(lambda self: self.running)
    @rule(data=st.data(), guesses=st.integers(1, 4), kept=st.integers(0, 3))
    def rewind(self, data, guesses, kept):
        request = data.draw(st.sampled_from(self.running))
        request.rewinds_to = length = len(request.tokens)
        known = self.computed.copy()
        with suppress(OutOfRoom):
            request.tokens += [1] * guesses
            self.run([request])
            with self.engine.exclusive() as cache:
                cache.rewind(request, length := length + min(kept, guesses - 1))
            self.computed = known
            self.guessed.add((request.salt, bytes(request.tokens)))
            request.tokens[length:] = [0]
            self.run([request])

    @precondition(lambda self: self.running)
    @rule(data=st.data(), pin=st.sampled_from([False, False, False, True]))
    def finish(self, data, pin):
        request = self.running.pop(data.draw(st.integers(0, len(self.running) - 1)))
        self.engine.remove([request])
        if pin:
            with suppress(OutOfRoom):
                warm(self.engine, request.tokens, request.salt, pin=True)
                self.pins.add((request.salt, bytes(request.tokens)))

    @rule()
    def finish_all(self):
        self.engine.remove(self.running)
        self.running = []

    @precondition(lambda self: self.pins)
    @rule(data=st.data())
    def unpin(self, data):
        self.pins.remove(pin := data.draw(st.sampled_from(sorted(self.pins, key=repr))))
        assert self.cache.pins.remove(Request(list(pin[1]), pin[0]))

    @precondition(lambda self: len(self.computed) > 4)
    @rule(clear=st.booleans())
    def reset(self, clear):
        # What was not yet published is lost either way.
        if clear:
            self.engine.scheduler.reset(keep=False)
            self.pins, self.computed = set(), set()
        else:
            self.finish_all()
            self.engine.scheduler.reset(keep=True)

    @invariant()
    def each_block_has_one_owner_and_the_budget_holds(self):
        cache, budget = self.cache, self.cache.budget
        kept = ((g, *group.kept_by(entry)) for entry in cache.index for g, group in enumerate(cache.groups))
        cached = Counter(block for block in kept if block[2])
        in_tables = Counter(
            (g, bool(sealed), n)
            for request in cache.sequences
            for g, table in enumerate(cache.tables_of(request))
            for sealed, numbers in enumerate(table)
            for n in filter(None, numbers)
        )
        for live in cache.recurrent._live.values() if self.recurs else ():
            own = [(False, live.block), (False, live.saved_block), *((True, n) for n in live.log)]
            blocks = [(len(cache.paged), kind, number) for kind, number in own if number]
            assert not live.planned and cached.keys().isdisjoint(blocks)
            in_tables.update(blocks)
        owners = cached + Counter({block: count for block, count in in_tables.items() if block not in cached})
        assert set(owners.values()) <= {1} and owners.keys() >= cache.storage.slots.keys()

        def size(blocks):
            return sum(cache.storage.block_bytes[group][sealed] for group, sealed, _ in blocks)

        assert size(owners) == budget.used_bytes <= self.limit
        assert size(in_tables) <= budget.held_bytes <= size(in_tables) + cache.pins.nbytes
        if not self.running and not self.pins:
            assert budget.held_bytes == 0

    @invariant()
    def no_entry_has_lost_its_parent(self):
        known = {Prefix.empty(b"model", salt) for salt in (None, "a")} | {e.prefix for e in self.cache.index}
        assert all(entry.parent in known for entry in self.cache.index)


TestCache = Cache.TestCase
TestCache.settings = settings(max_examples=120, stateful_step_count=30)
