"""Runs a model's vision tower once for each distinct image."""

import hashlib
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.compiler.capture.call_trace import traced
from kvpass.compiler.self_check.op_log import OpLog
from kvpass.errors import Unsupported
from kvpass.hf.images.inputs import PIXELS, Pixels
from kvpass.kernels.backend import NUMERICS_VERSION
from kvpass.kernels.cpu.threads import torch_on_the_same_threads
from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.eager import OnKernels
from kvpass.kernels.single_ops import SingleOps
from kvpass.runtime.cache.prefix import Salt, refined
from kvpass.runtime.cache.results import Results
from kvpass.runtime.cache.tiers.fingerprint import torch_platform
from kvpass.runtime.engine import Engine
from kvpass.runtime.image_layout import Image
from kvpass.runtime.out_of_memory import reporting_memory
from kvpass.runtime.setup import disk_of
from kvpass.system import forks
from kvpass.upstream.torch_private import OpOverload, TorchDispatchMode, draws, is_out_of_memory
from kvpass.weights.model_tensors import replicate

KIND = "images"
_SHARE_OF_LIMIT = 0.25
_MAX_SIGNATURES = 1024


class Tower:
    """For the model as it is now. Any thread may use it. The engine keeps it, and not it the engine."""

    def __init__(self, model: PreTrainedModel, engine: Engine) -> None:
        # A replica, as a forward pass may leave state behind, which would look like a change.
        self._model, self._engine, self._disk = replicate(model), weakref.proxy(engine), disk_of(engine)
        backend = engine.decoder.backend.name
        self._kernels = SingleOps(backend) if backend in native_backends() else None
        self._lock, self._own_name = forks.new_lock(), secrets.token_bytes(16)
        self._signatures: dict[bytes, bytes] = {}
        self._digests: dict[Any, Tensor] = {}  # the weights that it has read, by their digests
        self._has_run = False

    def encode(self, images: list[Pixels], salt: Salt) -> tuple[list[Image], list[Image]]:
        """All of them, and the distinct ones that it has had to compute. Those are not on the disk yet."""
        names = [refined(salt, self._signature(own) + _digest(own)) for own in images]
        distinct, computed = dict(zip(names, images, strict=True)), list[Image]()
        found = {name: Image(name, self._features(name, own, computed)) for name, own in distinct.items()}
        return [found[name] for name in names], computed

    def _features(self, name: bytes, pixels: Pixels, computed: list[Image]) -> Tensor:
        if (features := self._kept(name)) is not None:
            return features
        # One at a time, so that a thread finds what the one before it has computed.
        with self._lock:
            if (features := self._kept(name)) is None and (features := self._on_disk(name)) is None:
                computed.append(Image(name, features := self._run(pixels)))
            with self._engine.exclusive() as cache:
                Results.of(cache, KIND, _SHARE_OF_LIMIT).put(name, features)
        return features

    def store(self, images: list[Image]) -> None:
        for name, features in images if self._disk else ():
            assert self._disk is not None
            self._disk.store_result(name, safetensors.torch.save({KIND: features.cpu()}))

    def disown(self, images: list[Image]) -> list[Image]:
        """The model may have changed meanwhile, so no later call must find them, or the KV after them."""
        with self._engine.exclusive() as cache:
            Results.of(cache, KIND, _SHARE_OF_LIMIT).reset()
        return [Image(secrets.token_bytes(16), image.features) for image in images]

    def _kept(self, name: bytes) -> Tensor | None:
        with self._engine.exclusive() as cache:
            return Results.of(cache, KIND, _SHARE_OF_LIMIT).get(name)

    def _on_disk(self, name: bytes) -> Tensor | None:
        if self._disk and (payload := self._disk.read_result(name)):
            with suppress(SafetensorError, KeyError):
                return safetensors.torch.load(payload)[KIND].to(self._engine.decoder.kv.device)
        return None

    def _run(self, pixels: Pixels) -> Tensor:
        # The guards have to know its code. Later runs take the same way, and need not be slowed.
        tracing, self._has_run = nullcontext() if self._has_run else traced(), True
        with (
            torch_on_the_same_threads(),
            OnKernels(self._kernels) if self._kernels else nullcontext(),
            tracing,
        ):
            output = self._call(pixels)
        try:
            layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            return torch.stack([torch.cat([part.flatten(0, -2) for part in _parts(own)]) for own in layers])
        except (AttributeError, TypeError, RuntimeError, IndexError) as error:
            raise Unsupported(
                "the model's vision tower gives more than embeddings", detail=repr(error)
            ) from error

    def _call(self, pixels: Pixels) -> Any:
        device = self._model.device
        given = {
            name: value.to(device) if isinstance(value, Tensor) else value for name, value in pixels.items()
        }
        guard = _NoDraws() if any(module.training for module in self._model.modules()) else nullcontext()
        with _failing_over(), torch.no_grad(), torch.autocast(device.type, enabled=False), guard:
            return self._model.base_model.get_image_features(**given, return_dict=True)

    def _signature(self, pixels: Pixels) -> bytes:
        """Of the tower's weights, settings and code. Only the disk needs one that lasts."""
        if self._disk is None:
            return self._own_name
        values = pixels[PIXELS].to(self._model.device)
        layout = _digest(pixels | {PIXELS: f"{values.dtype}{values.shape}"})
        if (signature := self._signatures.get(layout)) is None:
            with torch.inference_mode(), OpLog({**self._digests, PIXELS: values}) as log, traced():
                self._call(pixels | {PIXELS: values})
            names = ((log.name_of(weight), weight) for weight in self._model.parameters())
            self._digests = {name: weight for name, weight in names if isinstance(name, bytes)}
            text = repr((log.ops, NUMERICS_VERSION, self._engine.decoder.backend.variant, torch_platform()))
            if len(self._signatures) >= _MAX_SIGNATURES:
                self._signatures.clear()
            self._signatures[layout] = signature = xxhash.xxh3_128_digest(text.encode())
        return signature


def _parts(features: Any) -> list[Tensor]:
    return [features] if isinstance(features, Tensor) else list(features)


def _digest(pixels: Pixels) -> bytes:
    """No one can make two images with the same one."""
    state = hashlib.sha256()
    for name, value in sorted(pixels.items()):
        state.update(
            repr((name, (value.dtype, value.shape) if isinstance(value, Tensor) else value)).encode()
        )
        if isinstance(value, Tensor):
            state.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return state.digest()


@contextmanager
def _failing_over() -> Iterator[None]:
    """The original code has errors of its own for bad input, and may need the images together."""
    with reporting_memory():
        try:
            yield
        except (ValueError, TypeError, IndexError, RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise Unsupported(
                "the model's vision tower fails on an image alone", detail=repr(error)
            ) from error


class _NoDraws(TorchDispatchMode):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if draws(op, args, kwargs or {}):
            raise Unsupported(
                "the vision tower draws random numbers, as dropout does until model.eval() is called"
            )
        return op(*args, **kwargs or {})
