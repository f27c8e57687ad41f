"""Every use of TRL's private names, so that an upgrade has one file to check. It imports none of TRL."""

from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

# The argument with which TRL's trainers ask their own `forward` for log-probabilities.
FUSED_HEAD = "fused_lm_head"


def under_fused_head(forward: Any) -> Any:
    """The `forward` that TRL's passes all other calls on to. None if this is not TRL's."""
    function: Any = getattr(forward, "__func__", None)
    if getattr(function, "__globals__", {}).get("__name__") != "trl.trainer.utils":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    is_known = function.__code__.co_name == "_fused_forward" and "original_forward" in cells
    return cells["original_forward"].cell_contents if is_known else None


def call_fused_head(model: nn.Module, hidden: Tensor, arguments: dict[str, Any]) -> Any:
    """TRL's own head, on these last hidden states in the place of those that the layers would give."""
    output = SimpleNamespace(last_hidden_state=hidden)
    return MethodType(model.forward.__func__, _WithLayers(model, lambda **_: output))(**arguments)  # type: ignore[attr-defined]


class _WithLayers:
    def __init__(self, model: nn.Module, layers: Callable[..., Any]) -> None:
        self._model, self.base_model = model, layers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
