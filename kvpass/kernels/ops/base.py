"""What every op has."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, TypeVar

from typing_extensions import Self, dataclass_transform

# A tensor for the reference and the shape rule. Elsewhere it is what stands for one: a node in a graph,
# a Var in a plan, and Columns or a Pool in a program.
Operand: TypeAlias = Any
AnyOp = TypeVar("AnyOp", bound="Op")
_SCALARS = {int, float, bool, str, type(None)}


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Op:
    """A subclass is a frozen dataclass, whose fields are the op's arguments.

    `vars(op)` has only those that were given, in their order. A plan's text lists just these, so a new
    argument with a default changes no KV's fingerprint.
    """

    by_name: ClassVar[dict[str, type["Op"]]] = {}
    name: str  # in a plan's text: the class's, in snake case
    # Whether it acts on each run of some columns alone, so that a token's heads may lie side by side.
    acts_on_runs: ClassVar[bool] = False
    _required: ClassVar[set[str]]
    _known: ClassVar[set[str]]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(cls, init=False, frozen=True, kw_only=True))  # type: ignore[arg-type]
        cls._known = {field.name for field in fields}
        cls._required = {field.name for field in fields if field.default is dataclasses.MISSING}
        cls.name = re.sub("(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
        if Op.by_name.setdefault(cls.name, cls) is not cls:
            raise TypeError(f"there is already an op named {cls.name}")

    def __init__(self, **given: Any) -> None:
        if not self._required <= given.keys() <= self._known:
            raise TypeError(f"{self.name} takes {sorted(self._known)}, but was given {list(given)}")
        vars(self).update(given)

    def reference(self) -> Any:
        """What it computes, in plain torch. A backend that has no kernel for it runs this."""
        raise NotImplementedError

    def out_width(self) -> int:
        """The result's last size, from the operands' shapes alone. By default that of the argument `x`."""
        return vars(self)["x"].shape[-1]

    def map(self, kind: Any, function: Callable[[Any], Any]) -> Self:
        """The same op, with function(operand) for each operand of this type, which is no scalar's."""
        mapped = object.__new__(type(self))
        given = mapped.__dict__
        for name, value in self.__dict__.items():
            if type(value) not in _SCALARS:
                value = function(value) if isinstance(value, kind) else map_leaves(value, kind, function)
            given[name] = value
        return mapped

    @classmethod
    def compute(cls, **given: Any) -> Any:
        return cls(**given).reference()


def map_leaves(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Containers come back as the lists and dicts that a stored plan reads back as."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is list and _SCALARS.issuperset(map(type, value)):
        return value
    if isinstance(value, dict):
        return {name: map_leaves(item, kind, function) for name, item in value.items()}
    return [map_leaves(item, kind, function) for item in value] if isinstance(value, (list, tuple)) else value


def changed(op: AnyOp, /, **changes: Any) -> AnyOp:
    """As `dataclasses.replace`, but arguments that were not given stay so."""
    return type(op)(**vars(op) | changes)
