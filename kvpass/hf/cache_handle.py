"""What `kvpass.cache(model)` returns."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from kvpass.errors import KVPassError
from kvpass.hf.calls import check_salt
from kvpass.hf.optimized import OptimizedGenerate
from kvpass.reporting import format_table
from kvpass.runtime.cache.prefix import count_tokens
from kvpass.runtime.cache.tiers.disk import remove_files
from kvpass.runtime.engine import Engine
from kvpass.runtime.longrope import request_for
from kvpass.runtime.setup import disk_of
from kvpass.runtime.texts import warm
from kvpass.system.sizes import format_size


@dataclass(frozen=True)
class CacheStats:
    """What the cache holds now, and what it has done since the model was optimized or last changed."""

    blocks: int = 0  # that can be found in memory
    tokens: int = 0  # in those blocks
    memory_bytes: int = 0  # running calls' blocks included
    memory_limit: int = 0
    pinned_bytes: int = 0
    disk_bytes: int = 0  # of the whole folder, other models' blocks included
    disk_limit: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    disk_tokens: int = 0  # how many of the reused ones came from the disk
    evicted_blocks: int = 0
    disk_errors: int = 0
    host_bytes: int = 0  # of blocks that a GPU has evicted
    host_limit: int = 0
    approximate_tokens: int = 0  # how many of the reused ones were borrowed from other texts, or compact once
    compact_blocks: int = 0  # in memory, beside `blocks`
    compact_bytes: int = 0  # their part of `memory_bytes`
    states: int = 0  # of recurrent layers, that later prompts can go on from
    state_bytes: int = 0  # their part of `memory_bytes`

    def to_dict(self) -> dict[str, int]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        memory = f"{format_size(self.memory_bytes)} of {format_size(self.memory_limit)}"
        disk = f"{format_size(self.disk_bytes)} of {format_size(self.disk_limit)}, {self.disk_errors} errors"
        host = f"{format_size(self.host_bytes)} of {format_size(self.host_limit)}"
        compact = f"{self.compact_blocks} blocks in {format_size(self.compact_bytes)}"
        reused = f"{self.reused_tokens} of {self.prompt_tokens} prompt tokens"
        approximate = f", {self.approximate_tokens} approximately"
        rows = {
            "memory": f"{memory}, {format_size(self.pinned_bytes)} pinned",
            "holds": f"{self.tokens} tokens in {self.blocks} blocks, after {self.evicted_blocks} evictions",
            "states": self.states and f"{self.states} in {format_size(self.state_bytes)}",
            "compact": self.compact_blocks and compact,
            "host": self.host_limit and host,
            "disk": disk if self.disk_limit else "not used",
            "reused": f"{reused}, {self.disk_tokens} from disk" + approximate * bool(self.approximate_tokens),
        }
        return format_table("kvpass cache", rows)


class CacheHandle:
    """Always acts on the model as it is now. A model that has changed starts with an empty cache."""

    def __init__(self, generate: Callable[[], OptimizedGenerate]) -> None:
        self._generate = generate

    def warm(self, ids: Any, pin: bool = False, *, cache_salt: str | None = None) -> None:
        """Computes and keeps the KV of a prompt's beginning. If pinned, it is not evicted until `unpin`.

        `ids` is a list or tensor of token ids, a batch of those, or what a tokenizer returns.
        """
        check_salt(cache_salt)
        generate, prompts = self._generate(), _prompts_in(ids)
        if generate.options.reuse == "off":
            raise KVPassError('With reuse="off" no KV is kept. Call kvpass.optimize(model, reuse="prefix").')
        if (engine := generate.current_engine()) is None:
            return  # it runs on its original code, as a warning has said
        if not (plan := engine.decoder.plan).serves(max(map(len, prompts))):
            raise KVPassError(
                f"Past {plan.stable_length} tokens this model runs on its original code, "
                "and no KV is reused. Warm a shorter text."
            )
        for prompt in prompts:
            warm(engine, prompt, cache_salt, pin)

    def unpin(self, ids: Any, *, cache_salt: str | None = None) -> bool:
        """Takes what `warm` was given, and returns whether that was pinned. Its KV stays until evicted."""
        check_salt(cache_salt)
        prompts = _prompts_in(ids)
        if (engine := self._engine()) is None:
            return False
        with engine.exclusive() as cache:
            unpinned = [
                cache.pins.remove(request_for(engine.decoder.plan, p, salt=cache_salt)) for p in prompts
            ]
        return any(unpinned)

    def flush(self) -> None:
        """Waits until the KV of all finished calls is in `cache_dir`."""
        self._engine()
        for disk in filter(None, map(disk_of, self._generate().engines)):
            disk.flush()

    def clear(self, *, disk: bool = True) -> None:
        """Forgets all KV, pinned or not, and the texts that drafts draw on.

        With `disk`, also removes this model's files from `cache_dir`, those from before a change to it too.
        """
        (generate := self._generate()).speculation.forget_texts()
        generate.own_engine()
        for engine in generate.engines:
            with engine.exclusive():
                engine.scheduler.reset(keep=False)
        if disk and generate.options.cache_dir and generate.disk_names:
            remove_files(Path(generate.options.cache_dir), generate.disk_names)

    def stats(self) -> CacheStats:
        if (engine := self._engine()) is None:
            return CacheStats()
        # Without the lock, as the disk's takes long.
        of_tiers: Counter[str] = Counter()
        for name, value in (item for tier in engine.lookup.cache.all_tiers for item in tier.stats().items()):
            # States and KV have tiers of their own, but one folder.
            of_tiers[name] = value + of_tiers[name] * (name not in ("disk_bytes", "disk_limit"))
        with engine.exclusive() as cache:
            entries = [entry for entry in cache.index if any(entry.blocks) or not cache.paged]
            states = len(cache.recurrent.checkpoints.of) if cache.recurrent else 0
            return CacheStats(
                blocks=len(entries),
                tokens=sum(count_tokens(entry.tokens) for entry in entries),
                memory_bytes=cache.budget.used_bytes,
                memory_limit=cache.budget.limit(),
                pinned_bytes=cache.pins.nbytes,
                evicted_blocks=cache.evicted_blocks,
                states=states,
                state_bytes=states * cache.storage.state_bytes,
                **engine.lookup.totals,
                **of_tiers,
            )

    def _engine(self) -> Engine | None:
        return self._generate().own_engine()


def _prompts_in(ids: Any) -> list[list[int]]:
    """Each row's tokens, without those that an attention mask hides."""
    mask = ids.get("attention_mask") if isinstance(ids, Mapping) else None
    rows = _rows_of(ids.get("input_ids") if isinstance(ids, Mapping) else ids)
    if mask is not None:
        masks = _rows_of(torch.as_tensor(mask).long() if hasattr(mask, "dtype") else mask)
        if list(map(len, masks)) != list(map(len, rows)):
            raise KVPassError(
                "The attention mask does not have the shape of the ids. Pass what the tokenizer gave."
            )
        rows = [list(compress(row, kept)) for row, kept in zip(rows, masks, strict=True)]
    if not all(rows):
        raise KVPassError("A prompt is empty. Give it at least one token.")
    return rows


def _rows_of(ids: Any) -> list[list[int]]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.tolist() if hasattr(value, "tolist") else value

    rows = plain(ids)
    rows = rows if isinstance(rows, list) and rows and isinstance(rows[0], list) else [rows]
    if not all(isinstance(row, list) and all(type(t) is int and 0 <= t < 2**32 for t in row) for row in rows):
        raise KVPassError(
            f"This {type(ids).__name__} is not token ids (whole numbers from 0), nor a batch of them. "
            "Pass tokenizer(text), or tokenizer.apply_chat_template(messages)."
        )
    return rows
