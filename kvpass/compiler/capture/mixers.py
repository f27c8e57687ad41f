"""The functions that recurrent layers are captured with.

transformers has no interface for these. It gives each model file its own copy of a few functions with shared
names, and the self-check shows by value that a model's copies compute what the ops do.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from kvpass.compiler.capture.rebinding import rebind
from kvpass.compiler.capture.recorder import Recorder
from kvpass.errors import Unsupported
from kvpass.kernels.ops import Norm
from kvpass.kernels.ops.recurrent import CausalConv, DeltaRule, Mixer, SelectiveScan

_L2_EPSILON = 1e-6


def record_mixers(replica: nn.Module, recorder: Recorder) -> None:
    stand_ins = {name: functools.partial(function, recorder) for name, function in _STAND_INS.items()}
    # No recorded token is padding.
    rebind(replica, _STAND_INS, stand_ins | {"apply_mask_to_padding_states": lambda x, _: x})


def run_mixers_on_torch(replica: nn.Module) -> None:
    """An optional package's kernels are less exact, and without one transformers warns that it is slow."""
    rebind(replica, _STAND_INS, {})


def _conv(
    recorder: Recorder,
    hidden_states: Tensor,  # [1, channels, tokens]
    weight: Tensor,  # [channels, taps]
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation != 1:
        raise Unsupported("its convolution is dilated")
    y = _call(
        recorder, CausalConv(shape=[1, *weight.shape[::-1]], x=hidden_states.mT, weight=weight.T, bias=bias)
    )
    return (y if activation is None else ACT2FN[activation](y)).mT


def _delta_rule(
    recorder: Recorder,
    query: Tensor,  # [1, tokens, key_heads, key_size], as is the key
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *_: Any,
    use_qk_l2norm_in_kernel: bool = False,
    **__: Any,
) -> tuple[Tensor, None]:
    (heads, value_size), size = value.shape[2:], key.shape[3]

    def scaled(x: Tensor, factor: float) -> Tensor:
        if not use_qk_l2norm_in_kernel:
            return x.flatten(2) * factor
        weight = torch.full([size], factor / math.sqrt(size), dtype=torch.float32, device=x.device)
        norm = Norm(x=x.flatten(2), size=size, eps=_L2_EPSILON / size, centred=False, weight=weight)
        return recorder.call_opaque(norm)

    q, k, shape = scaled(query, size**-0.5), scaled(key, 1.0), [heads, size, value_size]
    op = DeltaRule(shape=shape, q=q, k=k, v=value.flatten(2), gate=g.flatten(2), beta=beta)
    return _call(recorder, op).unflatten(2, (heads, -1)), None


def _mamba2(
    recorder: Recorder,
    hidden_states: Tensor,  # [1, tokens, heads, head_size]
    dt: Tensor,
    A: Tensor,
    B: Tensor,  # [1, tokens, groups, state_size], as is C
    C: Tensor,
    *_: Any,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **__: Any,
) -> Tensor:
    # transformers leaves the limits out of a step of one token.
    if not dt_softplus or dt_limit[0] > 0 or dt_limit[1] < math.inf:
        raise Unsupported("it limits its time steps in a prompt, but not in a reply")
    heads, size = hidden_states.shape[2:]
    op = SelectiveScan(
        shape=[heads, B.shape[3], size],
        x=hidden_states.flatten(2),
        dt=F.softplus(dt if dt_bias is None else dt + dt_bias),
        a=A[None],
        b=B.flatten(2),
        c=C.flatten(2),
        skip=None if D is None else D[:, None].expand(heads, size).flatten(),
    )
    return _call(recorder, op).unflatten(2, (heads, size)).float()


def _mamba(
    recorder: Recorder,
    hidden_states: Tensor,  # [1, channels, tokens], as are dt and z
    dt: Tensor,
    A: Tensor,  # [channels, state_size]
    B: Tensor,  # [1, state_size, tokens], as is C
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    dt = dt.mT if delta_bias is None else dt.mT + delta_bias
    dt, shape = F.softplus(dt) if delta_softplus else dt, [1, *A.shape[::-1]]
    y = _call(recorder, SelectiveScan(shape=shape, x=hidden_states.mT, dt=dt, a=A.T, b=B.mT, c=C.mT, skip=D))
    return (y if z is None else y * F.silu(z.mT)).mT


def _call(recorder: Recorder, op: Mixer) -> Tensor:
    if len(getattr(op, op.inputs[0])) != 1:
        raise Unsupported("its recurrence does not run along its tokens")
    return recorder.call_opaque(op)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _conv,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
}
