"""An engine with no model: a slot holds the whole text up to its token, which is what real KV depends on."""

from types import SimpleNamespace

import torch

from kvpass.kernels.step import BLOCK_SIZE, CARRIED, NOWHERE, ZEROS
from kvpass.runtime.cache.lookup import Lookup
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.state_lookup import StateLookup
from kvpass.runtime.cache.stream_order import StreamOrder
from kvpass.runtime.engine import Engine
from kvpass.runtime.policy import STEP_TOKENS

EXACT_BYTES, STATE_BYTES = 4, 6


class Storage:
    device = torch.device("cpu")
    order, gives_back = StreamOrder(device), True

    def __init__(self, quantised, windows, recurs=False):
        self.is_quantised, self.windows = quantised, windows
        self.block_bytes = [(EXACT_BYTES, int(quantised))] * len(windows)
        self.slots = {}  # by group, kind and number
        self.block_bytes += [(STATE_BYTES, 1)] * recurs
        self.states, self.state_bytes = (self, STATE_BYTES) if recurs else (None, 0)

    def replay(self, step):
        self.walk(step, [self.slots[len(self.windows), True, block]["token"] for block in step.token_ids])

    def walk(self, step, tokens):
        """A recurrent layer whose state is its text. Returns that after each row."""
        group, texts = len(self.windows), {}
        for row, load, store in (visit for visits in step.visits for visit in visits):
            if load != CARRIED:
                text = b"" if load == ZEROS else self.slots[group, False, load]["text"]
            text += bytes([tokens[row]])
            assert texts.setdefault(row, text) == text
            if store != NOWHERE:
                self.slots[group, False, store] = {"text": text}
        self.slots |= {
            (group, True, n): {"token": tokens[row]} for row, n in enumerate(step.logs) if n != NOWHERE
        }
        return [texts[row] for row in range(len(tokens))]

    def reserve(self, *_):
        pass

    def discard(self, group, sealed, first, count=1):
        for number in [first] if count == 1 else [n for _, _, n in self.slots if first <= n < first + count]:
            self.slots.pop((group, sealed, number), None)

    def copy(self, group, sealed, source, target):
        self.slots[group, sealed, target] = dict(self.slots[group, sealed, source])

    def move_slots(self, group, number, moves):
        block = self.slots[group, False, number]
        block |= {target: block[source] for target, source in moves.items()}


class Decoder:
    vocabulary, step_tokens = 256, STEP_TOKENS
    positions, plan = SimpleNamespace(end=100_000), SimpleNamespace(last_position=None)

    def __init__(self, storage):
        self.storage = storage
        self.texts, self.steps = [], []

    def __call__(self, step):
        """A row's logits are the number in `texts` of what its query saw."""
        first, seen = len(self.texts), [self._run(step, *group) for group in enumerate(self.storage.windows)]
        seen += [self.storage.walk(step, step.token_ids)] if self.storage.states else []
        assert all(texts == seen[0] for texts in seen)
        self.texts += seen[0]
        self.steps.append(step)
        return torch.tensor([first + row for row in step.wanted]).view(-1, 1)

    def _run(self, step, group, window):
        slots, texts, places = self.storage.slots, [], step.slots
        for sequence, (rows, exact) in enumerate(step.sequences(group)):
            sealed = step.sealed_table(sequence, group)
            for row in range(rows.start, rows.stop):
                position, text = step.positions[row], b""
                own, slot = divmod(places[row], BLOCK_SIZE)
                before = step.slots_read_by(row)[-2] if step.parents[row] >= 0 else position - 1
                for index in range(
                    max(0, window and position - window + 1) // BLOCK_SIZE, before // BLOCK_SIZE + 1
                ):
                    is_sealed = self.storage.is_quantised and 0 < index < own
                    block = slots[group, is_sealed, (sealed if is_sealed else exact)[index]]
                    longer = block[min(before - index * BLOCK_SIZE, BLOCK_SIZE - 1)]
                    assert longer.startswith(text)
                    text = longer
                texts.append(text + bytes([step.token_ids[row]]))
                assert exact[own]
                slots.setdefault((group, False, exact[own]), {})[slot] = texts[-1]
                if self.storage.is_quantised and own and position % BLOCK_SIZE == BLOCK_SIZE - 1:
                    slots[group, True, sealed[own]] = dict(slots[group, False, exact[own]])
        return texts


def engine(limit=10**6, quantised=False, windows=(0,), recurs=False):
    cache = PrefixCache(storage := Storage(quantised, windows, recurs), limit, b"model")
    return Engine(Decoder(storage), StateLookup(cache, cache.recurrent) if recurs else Lookup(cache))


def text_seen(engine, request):
    return list(engine.decoder.texts[request.logits])
