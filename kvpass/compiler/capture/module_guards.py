"""The guards on a model's own modules, which tell a switch of its mode from any other change."""

import gc
import sys
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from kvpass.kernels.cpu.extension import native
from kvpass.upstream.torch_private import FORWARD_HOOKS
from kvpass.upstream.transformers_private import MODULE_STATE, SWITCHES, is_idle_hook

# The value of each switch in each module: training or not, and with which adapters.
Mode = tuple[Any, ...]
_APART = MODULE_STATE | {*SWITCHES, FORWARD_HOOKS}


class ModuleGuards:
    def __init__(self, model: nn.Module, unread: Collection[str]) -> None:
        """`unread` are attributes of the model itself."""
        self.modules = list(model.modules())
        self._attributes, self._unread = list(map(vars, self.modules)), unread
        # In some releases of Python 3.13, the collector finds an object's attributes only through the object.
        self._holders = [*self._attributes, *(self.modules if sys.version_info[:2] == (3, 13) else ())]
        self._hooks = [attributes[FORWARD_HOOKS] for attributes in self._attributes]
        self._settled = self._without_mode()
        self._note_mode()

    def guarded(self) -> Iterator[dict[str, Any]]:
        """Each module's attributes, but for its mode and its hooks."""
        for attributes in self._attributes:
            apart = {*_APART, *self._unread} if attributes is self._attributes[0] else _APART
            yield {name: value for name, value in attributes.items() if name not in apart}

    def hooks(self) -> list[Any]:
        """Gradient checkpointing adds an idle one whenever it is turned on."""
        return [hook for own in filter(None, self._hooks) for hook in own.values() if not is_idle_hook(hook)]

    def hold(self) -> bool:
        """If they do, `mode` is the current one."""
        if are_same(self._all(), self._latest):
            return True
        if holds := are_same(self._without_mode(), self._settled):
            self._note_mode()
        return holds

    def _note_mode(self) -> None:
        switches = [attributes.get(name) for name in SWITCHES for attributes in self._attributes]
        self._lists = [value for value in switches if type(value) is list]
        self.mode: Mode = tuple(tuple(value) if type(value) is list else value for value in switches)
        self._latest = self._all()

    def _all(self) -> list[Any]:
        """Far quicker than to leave some out. The collector skips keys that are texts."""
        names = chain.from_iterable(self._attributes)
        return [*gc.get_referents(*self._holders, *self._lists), *names, *self._classes(), *self.hooks()]

    def _without_mode(self) -> list[Any]:
        items = (chain(own, own.values()) for own in self.guarded())
        hooks = (attributes[FORWARD_HOOKS] for attributes in self._attributes)
        return [*chain.from_iterable(items), *self._classes(), *hooks, *self.hooks()]

    def _classes(self) -> Iterator[Any]:
        """With the dicts, as a module may be given another."""
        return chain(map(type, self.modules), map(vars, self.modules))


def are_same(first: list[Any], second: list[Any]) -> bool:
    is_identical = native is not None and native.same_objects(first, second)
    return len(first) == len(second) and (is_identical or all(map(_is_same, first, second)))


def _is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if issubclass(type(first), Tensor):
        # accelerate makes new ones after each forward pass of an offloaded module.
        return first.is_meta and second.is_meta and (first.shape, first.dtype) == (second.shape, second.dtype)
    return type(first) in (int, float, str) and repr(first) == repr(second)
