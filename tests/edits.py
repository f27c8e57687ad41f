"""Seeded edits to a model's values, settings and code, by many routes. The same seed makes the same edit."""

import ctypes
import functools
import io
import os
import random
import struct
import sys
import types

import torch
import torch.nn.functional as F
from torch import nn

import tiny

PROMPT = tiny.text(70)
INPUTS = tiny.batch([PROMPT])
# Pages are watched only in matrices of this size.
SIZES = {"intermediate_size": 1536, "vocab_size": 1536, "initializer_range": 0.1}
GLOBAL_GAIN = [1.0]
PLUGIN = types.ModuleType("plugin")
PLUGIN.gain_1 = PLUGIN.gain = 1.0


class Knob:
    gain = 1.0


class SlottedKnob:
    __slots__ = ("gain",)


class Scaled(nn.Module):
    """Reads its factor from all kinds of places that are no tensors."""

    class_gain = 1.0

    def __init__(self, inner):
        super().__init__()
        self.inner, self.knob, self.slotted = inner, types.SimpleNamespace(nested=Knob()), SlottedKnob()
        self.slotted.gain, self.table, self.array = 1.0, {"gains": [1.0]}, torch.ones(3).numpy()

    def forward(self, x):
        gain = self.knob.nested.gain * self.slotted.gain * self.table["gains"][0] * float(self.array[1])
        gain *= _gain_of(PLUGIN) * getattr(PLUGIN, f"gain_{len(self.table)}") * float(os.getenv("GAIN", "1"))
        gain *= getattr(next(self.inner.parameters()), "gain", 1.0)
        return self.inner(x) * (gain * self.class_gain * GLOBAL_GAIN[0])


def _gain_of(module):
    return module.gain


def model(kind="llama"):
    made = tiny.model(kind, **SIZES)
    made.model.layers[0].mlp = Scaled(made.model.layers[0].mlp)
    # With only bf16 values, each matrix is copied.
    return made.eval().bfloat16().float()


def _place(made, rng):
    """A tensor, and the index of one value that the prompt's logits depend on."""
    name, tensor = rng.choice([*made.named_parameters(), *made.named_buffers()][:-1])
    index = [rng.randrange(size) for size in tensor.shape]
    if "embed_tokens" in name:
        index[0] = rng.choice(PROMPT)
    return tensor, tuple(index)


def _through_data(made, rng, _):
    tensor, index = _place(made, rng)
    tensor.data[index] += 4


def _through_numpy(made, rng, _):
    tensor, index = _place(made, rng)
    tensor.detach().numpy()[(slice(index[0], index[0] + 3), *index[1:])] -= 4


def _through_dlpack(made, rng, _):
    tensor, index = _place(made, rng)
    torch.from_dlpack(tensor.detach())[index] = 4


def _through_a_pointer(made, rng, _):
    tensor, index = _place(made, rng)
    ctypes.c_float.from_address(tensor[index].data_ptr()).value = -4


def _through_a_read(made, rng, _):
    tensor, index = _place(made, rng)
    memory = (ctypes.c_char * 4).from_address(tensor[index].data_ptr())
    io.BytesIO(struct.pack("f", 4.5)).readinto(memory)


def _fused_step_on_one_row(made, rng, _):
    weight = rng.choice([p for name, p in made.named_parameters() if "proj" in name and p.dim() > 1])
    weight.grad = torch.zeros_like(weight)
    weight.grad.flatten(0, -2)[rng.randrange(weight.shape[-2])] = 1
    torch.optim.AdamW([weight], lr=1.0, weight_decay=0, fused=True).step()
    weight.grad = None


def _swap_two_values(made, rng, _):
    """No sum of the values changes."""
    row = made.model.embed_tokens.weight.data[rng.choice(PROMPT)]
    low, high = int(row.argmin()), int(row.argmax())
    row[[low, high]] = row[[high, low]]


def _new_memory(made, rng, _):
    tensor, index = _place(made, rng)
    (values := tensor.data.clone())[index] += 4
    tensor.data = values


def _set(find, name):
    return lambda made, rng, patch: patch.setattr(find(made), name, rng.uniform(0.2, 0.7), raising=False)


def _scaled(made):
    return next(module for module in made.modules() if isinstance(module, Scaled))


def _in_a_list(made, rng, _):
    _scaled(made).table["gains"][0] = rng.uniform(2, 3)


def _in_an_array(made, rng, _):
    _scaled(made).array[1] = rng.uniform(2, 3)


def _in_a_global(_, rng, patch):
    patch.setattr(sys.modules[__name__], "GLOBAL_GAIN", [rng.uniform(2, 3)])


def _swap_layers(made, *_):
    first, second = made.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def _swap_class(made, rng, _):
    norm, gain = made.model.layers[1].input_layernorm, rng.uniform(2, 3)

    class Louder(type(norm)):
        def forward(self, x):
            return super().forward(x) * gain

    norm.__class__ = Louder


def _file_of(made):
    return sys.modules[type(made).__module__]


def _replace_a_helper(made, rng, patch):
    sign = rng.uniform(0.2, 0.7)
    patch.setattr(_file_of(made), "rotate_half", lambda x: torch.cat([x[..., 8:] * -sign, x[..., :8]], -1))


def _replace_a_helpers_code(made, rng, patch):
    source = f"lambda x: torch.cat([x[..., 8:], x[..., :8] * {rng.uniform(0.2, 0.7)}], -1)"
    helper = _file_of(made).rotate_half
    if not helper.__closure__:
        patch.setattr(helper, "__code__", eval(source).__code__)


def _stretch_later_positions(made, rng, patch):
    kind, start = type(made.model.rotary_emb), rng.randrange(20, 60)
    original = getattr(kind.forward, "original", kind.forward)

    @functools.wraps(original)
    def forward(self, x, position_ids):
        return original(self, x, torch.where(position_ids > start, position_ids * 3, position_ids))

    forward.original = original
    patch.setattr(kind, "forward", forward)


def _change_a_closure(made, rng, patch):
    """The first time it brings the closure, and from then on it changes only the cell."""
    kind, gain = type(made.model.norm), rng.uniform(1.5, 2)
    if hasattr(kind.forward, "set_gain"):
        return kind.forward.set_gain(gain)
    original = kind.forward

    def forward(self, x):
        return original(self, x) * gain

    def set_gain(value):
        nonlocal gain
        gain = value

    forward.set_gain = set_gain
    return patch.setattr(kind, "forward", forward)


def _replace_a_torch_function(_, rng, patch):
    gain = rng.uniform(0.2, 0.7)
    patch.setattr(F, "silu", lambda x: torch.relu(x) * gain)


VALUES = {
    "one value through .data": _through_data,
    "part of a column through NumPy": _through_numpy,
    "DLPack": _through_dlpack,
    "a pointer": _through_a_pointer,
    "readinto": _through_a_read,
    "a fused step on one row": _fused_step_on_one_row,
    "two values swapped": _swap_two_values,
    "new memory": _new_memory,
}
SETTINGS = {
    "epsilon": _set(lambda made: made.model.layers[1].input_layernorm, "variance_epsilon"),
    "attention's scale": _set(lambda made: made.model.layers[0].self_attn, "scaling"),
    "rotary scale": _set(lambda made: made.model.rotary_emb, "attention_scaling"),
    "a plain object": _set(lambda made: _scaled(made).knob.nested, "gain"),
    "a slot": _set(lambda made: _scaled(made).slotted, "gain"),
    "a class attribute": _set(lambda _: Scaled, "class_gain"),
    "a list in a dict": _in_a_list,
    "an array": _in_an_array,
    "a global": _in_a_global,
    "a module that is passed on": _set(lambda _: PLUGIN, "gain"),
    "a computed name": _set(lambda _: PLUGIN, "gain_1"),
    "a parameter's attribute": _set(lambda made: next(_scaled(made).parameters()), "gain"),
    "the environment": lambda _, rng, patch: patch.setenv("GAIN", str(rng.uniform(2, 3))),
}
CODE = {
    "a class swapped": _swap_class,
    "a helper replaced": _replace_a_helper,
    "a helper's code replaced": _replace_a_helpers_code,
    "later positions stretched": _stretch_later_positions,
    "a closure": _change_a_closure,
    "a function of torch": _replace_a_torch_function,
}
ALL = VALUES | SETTINGS | CODE | {"layers swapped": _swap_layers}


def apply(name, seed, patch, *models):
    for made in models:
        ALL[name](made, random.Random(seed), patch)
