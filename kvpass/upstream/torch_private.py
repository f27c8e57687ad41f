"""Every use of torch's private names, so that an upgrade has one file to check."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily as with_real_tensors
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

__all__ = ["OpOverload", "TorchDispatchMode", "with_real_tensors"]

# `torch.inference_mode()` as `InferenceMode(True)`, without its four calls in Python.
InferenceMode = torch._C._InferenceMode
# What `nn.RMSNorm` calls on a GPU.
FUSED_RMS_NORM = torch.ops.aten._fused_rms_norm.default
GROUPED_MM, TO_COPY = torch.ops.aten._grouped_mm.default, torch.ops.aten._to_copy.default
# A module's list of the tensors that DistributedDataParallel leaves alone.
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"
# The attribute with the hooks that run after a module.
FORWARD_HOOKS = "_forward_hooks"
# What a `CallInterceptor` sets on its module.
INTERCEPTION = ("_call_impl", "_replicate_for_data_parallel")


class CallInterceptor:
    """Gets `module(...)`. It leaves `forward` alone, which other libraries inspect and wrap.

    An object, so that it follows the module through deepcopy and pickle.
    """

    def __init__(self, module: Any) -> None:
        self.module = module

    @classmethod
    def put_on(cls, module: nn.Module) -> None:
        interceptor = cls(module)
        vars(module).update(zip(INTERCEPTION, (interceptor, interceptor.replica), strict=True))

    @staticmethod
    def take_off(module: nn.Module) -> None:
        for name in INTERCEPTION:
            vars(module).pop(name, None)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module)._call_impl(self.module, *args, **kwargs)

    def replica(self) -> nn.Module:
        """For `nn.DataParallel`, whose replicas would otherwise all call the first device's module."""
        self.take_off(replica := type(self.module)._replicate_for_data_parallel(self.module))
        return replica


def is_being_traced() -> bool:
    """Whether something wants to see the ops that a module runs."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()


class WrapperTensor(Tensor):
    """A tensor with a shape and a dtype but no storage. Its subclass's `__torch_dispatch__` runs every op."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def wrapper(cls, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
        # A view of an ordinary tensor must not be an inference tensor.
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def version_of(tensor: Tensor) -> int:
    """A count of in-place edits, which tensors made in inference mode do not keep."""
    return 0 if tensor.is_inference() else tensor._version


def forward_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    yield from module._forward_pre_hooks.values()
    yield from module._forward_hooks.values()


def global_forward_hooks() -> list[Callable[..., Any]]:
    before, after = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [*before.values(), *after.values()]


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def compiled_methods(module: nn.Module) -> list[str]:
    """The attributes that `module.compile()` and `module.forward = torch.compile(module.forward)` set."""
    compiled = {name: vars(module).get(name) for name in ("forward", "_compiled_call_impl")}
    originals = module._call_impl, type(module).forward.__get__(module)
    return [
        name
        for name, method in compiled.items()
        if getattr(method, "_torchdynamo_orig_callable", None) in originals
    ]


def mutates(op: OpOverload) -> bool:
    return op._schema.is_mutable


def draws(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call takes random numbers. Dropout and attention have the tag at any rate."""
    schema = op._schema.arguments if torch.Tag.nondeterministic_seeded in op.tags else None
    if schema is None:
        return False
    named = (
        {a.name: a.default_value for a in schema}
        | dict(zip((a.name for a in schema), args, strict=False))
        | {**kwargs}
    )
    return bool(
        named.get("dropout_p", named["p"] and named["train"] if "train" in named and "p" in named else True)
    )


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """What a call of the op writes to, with lists taken apart."""
    for index, argument in enumerate(op._schema.arguments if mutates(op) else ()):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value]


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether `op.decompose` spells it in other ops."""
    return op._can_decompose()


def named_arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    schema = node.target._schema.arguments
    named = {argument.name: argument.default_value for argument in schema}
    return named | dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs


def same_sizes(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes are equal for certain, without adding a guard on symbolic ones."""
    if isinstance(first, tuple):
        return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))
    return statically_known_true(first == second)


def aot_backend(
    compiler: Callable[[GraphModule, list[Any]], Callable[..., Any]],
    decompositions: Mapping[OpOverload, Callable[..., Any]],
) -> Callable[..., Any]:
    """A dynamo backend that hands `compiler` an ATen graph whose only writes, to inputs, come last."""
    settings = {"decompositions": dict(decompositions), "keep_inference_input_mutations": True}
    from torch._dynamo.backends.common import aot_autograd  # which takes a third of a second

    return aot_autograd(fw_compiler=compiler, **settings)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks a compiled graph as one that takes its inputs as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function
