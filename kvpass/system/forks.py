"""Keeps a forked process working, though it has only the thread that forked.

A thread that the fork leaves behind counts as interrupted: its locks are freed, and its work is repaired.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

Owner = TypeVar("Owner")
Value = TypeVar("Value")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_repairs: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_delays: weakref.WeakSet[Any] = weakref.WeakSet()
_held_for_fork = ExitStack()


def new_lock(reentrant: bool = False) -> AbstractContextManager[Any]:
    """One that no vanished thread holds in a child."""
    _locks.add(lock := threading.RLock() if reentrant else threading.Lock())
    return lock


_forking = new_lock()


class cached_property(functools.cached_property[Value]):
    """Before Python 3.12, the standard one holds a lock for all instances while it computes."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        super().__init__(compute)
        self.lock = new_lock(reentrant=True)


def repair_in_child(owner: Owner, repair: Callable[[Owner], None]) -> None:
    """Calls `repair(owner)` in each child, for as long as the owner lives."""
    _repairs[owner] = repair


def delaying_forks() -> AbstractContextManager[Any]:
    """A short block that no fork happens in. Several threads may be in one."""
    with _forking:
        _delays.add(lock := threading.Lock())
    return lock


def around_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where the system can fork."""
    if hasattr(os, "fork"):
        os.register_at_fork(**hooks)


def _wait_for_delays() -> None:
    _held_for_fork.enter_context(_forking)
    for lock in list(_delays):
        _held_for_fork.enter_context(lock)


def _let_go() -> None:
    _held_for_fork.pop_all().close()


def _repair() -> None:
    _let_go()
    for lock in list(_locks):
        # A reentrant one stays with the thread that forked.
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as the standard library does with its own
    for owner, repair in list(_repairs.items()):
        repair(owner)


around_fork(before=_wait_for_delays, after_in_parent=_let_go, after_in_child=_repair)
