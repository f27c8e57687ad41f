"""Says which part of a model a refusal is about, and what its user can do."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from torch.fx import Node

from kvpass.compiler.capture.tape import Tape
from kvpass.errors import Unsupported
from kvpass.kernels.interpreter import name_of
from kvpass.passes.graph import Depends
from kvpass.passes.recognize_pointwise import SPELLED

_REPORT_IT = "report it with the output of KVPASS_DEBUG=fallbacks"
_IN_TRAINING = "The model is in training mode, so try model.eval() first."
_ELSEWHERE = f"Unless you can change that, choose a model that kvpass's docs list as native, or {_REPORT_IT}."


@contextmanager
def explaining(model: nn.Module) -> Iterator[None]:
    """Gives a refusal the part and the remedy that it was raised without."""
    try:
        yield
    except Unsupported as cause:
        cause.part = cause.part or _described(model, _running_module(cause))
        cause.remedy = cause.remedy or (_IN_TRAINING if model.training else _ELSEWHERE)
        raise


def without_kernels(model: nn.Module, tape: Tape, names: Sequence[str]) -> Unsupported:
    """For the ops of a plan that run on torch."""
    callers: dict[str, list[str]] = {}
    for value in tape.values:
        if value.module is not None and value.depends == Depends.TOKENS:
            callers.setdefault(_packet(name_of(value.target)), []).append(value.module)
    # Casts and sums are called all over a model, and have kernels in most places.
    known = [name for name in map(_packet, names) if name in callers]
    telling = min(known, key=lambda name: (name in SPELLED, len(callers[name])), default=None)
    return Unsupported(
        "there is no kernel for one of its operations",
        remedy=f"The rest is accelerated. To have this part served too, {_REPORT_IT}.",
        part=_described(model, telling and callers[telling][0]),
        detail=f"These have no kernel: {', '.join(names)}",
    )


def _module_of(node: Node) -> str | None:
    """A node that a pass has added stands just before the one that it was added for."""
    while "module" not in node.meta and node.op == "call_function":
        node = node.next
    return node.meta.get("module")


def _packet(name: str) -> str:
    return name.removeprefix("aten.").partition(".")[0]


def _described(model: nn.Module, name: str | None) -> str | None:
    module = dict(model.named_modules(remove_duplicate=False)).get(name) if name else None
    return None if module is None else f"{name} ({type(module).__name__})"


def _running_module(error: BaseException | None) -> str | None:
    """The innermost module that was running, or whose ops a pass was rewriting."""
    names: dict[nn.Module, str] = {}
    found = None
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            module, node = frame.f_locals.get("self"), frame.f_locals.get("node")
            if isinstance(module, nn.Module):
                # The outermost is the copy of the model that was being recorded.
                names = names or {inner: name for name, inner in module.named_modules()}
                found = names.get(module, found)
            elif isinstance(node, Node):
                found = _module_of(node) or found
        error = error.__cause__
    return found
