"""What `kvpass doctor` looks at."""

import contextlib
import math
import os
import platform
import re
import tempfile
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

import kvpass
from kvpass.api import optimized_generate
from kvpass.cli import gpu_checks
from kvpass.cli.finding import Finding
from kvpass.cli.flags import Loading
from kvpass.cli.serve import missing_for_server
from kvpass.errors import FallbackWarning, KVPassError
from kvpass.kernels.cpu.threads import usable_cpus
from kvpass.kernels.cpu.variants import native_backends, variant_statuses
from kvpass.kernels.selection import choose_backend, why_no_kernels
from kvpass.options import Options
from kvpass.runtime.cache.capacity import longest_text
from kvpass.runtime.position_table import MAX_POSITIONS
from kvpass.system import home
from kvpass.system.sizes import format_size, free_memory, parse_size, total_memory
from kvpass.text.prompts import end_tokens
from kvpass.text.syntax.learning import learn
from kvpass.weights.checkpoints.checkpoint import Checkpoint, Quantised
from kvpass.weights.rounding import FORMATS

# Those that the kernels use, as Linux names them.
_FEATURES = r"avx2|fma|f16c|avx_vnni|avx512(f|bw|_vnni|_bf16)|amx_(tile|bf16|int8)|asimd(dp)?|bf16"
_SHORT_CONTEXT = 2048


def _found(name: str, detail: str, remedy: str | None = None, unless: object = False) -> Finding:
    """A warning if there is something to remedy."""
    return Finding(name, "warning", detail, remedy) if remedy and not unless else Finding(name, "ok", detail)


def of_machine(options: Options, loading: Loading) -> Iterator[Finding]:
    versions = [f"{name} {version(name)}" for name in ("kvpass", "torch", "transformers")]
    yield _found("versions", ", ".join([*versions, f"Python {platform.python_version()}"]))
    yield _found("cpu", _describe_cpu())
    if (device := torch.device(loading.device)).type == "cuda":
        yield Finding("gpu", "ok", gpu_checks.describe(device))
    yield (backend := _backend(options.backend, device))
    if backend.detail == "triton":
        yield from gpu_checks.of_samples(device)
    elif device.type == "cpu":
        yield from _units(options.backend)
    yield _threads()
    yield _found("memory", f"{format_size(free_memory(device))} free of {format_size(total_memory(device))}")
    remedy = "Set KVPASS_HOME, or each process compiles and packs anew."
    yield _writable("home", home.folder(), "warning", remedy)
    if options.cache_dir:
        yield _writable("cache_dir", Path(options.cache_dir), "failed", "Give another --cache-dir.")
    detail = f"lacks {', '.join(missing)}" if (missing := missing_for_server()) else "installed"
    yield _found(
        "server", detail, "If you want kvpass serve: pip install 'kvpass[serve]'", unless=not missing
    )


def of_model(source: str, options: Options, loading: Loading) -> Iterator[Finding]:
    try:
        yield (fits := _fits(loading.checkpoint(source), options, torch.device(loading.device)))
        if fits.status != "failed":
            yield from _running(source, options, loading)
    except KVPassError as error:
        yield Finding("model", "failed", " ".join(str(error).split()))


def _describe_cpu() -> str:
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = fields.get("flags", fields.get("Features", "")).split()
    features = [flag for flag in flags if re.fullmatch(_FEATURES, flag)] or list(native_backends().values())
    return f"{fields.get('model name') or platform.processor() or platform.machine()}: {' '.join(features)}"


def _backend(wanted: str, device: torch.device) -> Finding:
    try:
        chosen = choose_backend(wanted, device)
    except KVPassError as error:
        return Finding("backend", "failed", str(error))
    if chosen == "torch":
        remedy = why_no_kernels(device) if wanted == "auto" else "Leave out --backend"
        is_original = wanted == "auto" and device.type != "cpu"
        detail = (
            "none, so models keep their original code"
            if is_original
            else "torch, which is a reference and no speed-up"
        )
        return _found("backend", detail, f"{remedy}.")
    detail = f"{chosen} (variant {native_backends()[chosen]})" if chosen in native_backends() else chosen
    if chosen != (best := choose_backend("auto", device)):
        return _found("backend", detail, f"Leave out --backend: {best} is faster here.")
    if chosen == "generic":
        return _found(
            "backend", detail, "It is slow. In a virtual machine, pass the host's CPU type through."
        )
    if device.type == "cpu" and torch.cuda.is_available():
        return _found("backend", detail, f"--device cuda would use the {torch.cuda.get_device_name()}.")
    return _found("backend", detail)


def _units(wanted: str) -> Iterator[Finding]:
    """Which of the CPU's units the kernels use, and why not the others."""
    backends = native_backends()
    chosen = next(iter(backends.values()), None) if wanted == "auto" else backends.get(wanted)
    statuses = {status.name: status for status in variant_statuses()}
    used: list[str] = []
    while chosen:
        used.insert(0, chosen)
        chosen = statuses[chosen].base
    units = {name: status for name, status in statuses.items() if status.unit}
    groups = {
        "uses": [status.unit for name, status in units.items() if name in used],
        "this backend does not need": [
            status.unit for name, status in units.items() if name not in used and not status.obstacle
        ],
        "the CPU lacks": [status.unit for status in units.values() if not status.has_unit],
    }
    if detail := "; ".join(f"{verb} {', '.join(names)}" for verb, names in groups.items() if names):
        yield _found("units", detail)
    for status in units.values():
        if status.has_unit and status.obstacle:
            remedy = "The kernels run without it. docs/reference/platforms.md says what it needs."
            yield _found(status.unit, f"the CPU has it, but {status.obstacle}", remedy)


def _threads() -> Finding:
    threads, cores = torch.get_num_threads(), psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = usable_cpus()
    best, detail = min(cores, allowed), f"{threads}, on {cores} cores and {allowed} usable CPUs"
    too_many = f"The kernels use only {allowed}, but torch's own ops wait for the others"
    cause = too_many if threads > allowed else "Cores lie idle"
    remedy = f"{cause}. Pass --threads {best}, or set OMP_NUM_THREADS={best}."
    return _found("threads", detail, remedy, unless=best <= threads <= allowed)


def _writable(name: str, folder: Path, status: str, remedy: str) -> Finding:
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return Finding(name, status, f"{folder} cannot be written: {error.strerror}", remedy)
    return _found(name, f"{folder}, with {format_size(psutil.disk_usage(str(existing)).free)} free")


def _fits(checkpoint: Checkpoint, options: Options, device: torch.device) -> Finding:
    """An estimate, as loading a model that is too large could end the process."""
    size = 0
    for tensor in checkpoint.tensors.values():
        if isinstance(tensor, Quantised):
            own = tensor.format.nbytes(*tensor.shape)
        else:
            own = tensor.numel() * checkpoint.skeleton.dtype.itemsize
        if options.weights and len(shape := tensor.shape) > 1:
            own = min(own, FORMATS[options.weights][0].nbytes(math.prod(shape[:-1]), shape[-1]))
        size += own
    size, free = min(size, parse_size(options.weight_memory) or size), free_memory(device)
    detail = f"about {format_size(size)} of weights, in {format_size(free)} of free memory"
    if size <= free:
        return _found("fits", detail)
    remedy = f"--weight-memory {max(1, free >> 21)}MiB to stream them"
    return Finding(
        "fits", "failed", detail, f"Pass {'--weights int4, or ' * (options.weights != 'int4')}{remedy}."
    )


def _running(source: str, options: Options, loading: Loading) -> Iterator[Finding]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # the findings name them
        model, tokenizer = loading.optimized(source, options)
        ids = torch.ones(1, 4, dtype=torch.long, device=model.device)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, pad_token_id=0)
    report = kvpass.report(model)
    for fallback in report.fallbacks:
        yield _found("compiles", fallback, "It works, but slower. docs/models.md lists what is native.")
    if not report.fallbacks:
        yield _found("compiles", f"{type(model).__name__} runs wholly on {report.backend}")
    if report.backend == "triton":
        yield gpu_checks.of_kernels("this model", lambda: kvpass.optimize(model, **vars(options)))
    if engine := optimized_generate(model).current_engine():
        with engine.exclusive() as cache:
            tokens = longest_text(cache, MAX_POSITIONS)
        detail = f"{format_size(report.kv_bytes_per_token)} a token, with room for {tokens} tokens"
        is_short = tokens < min(_SHORT_CONTEXT, engine.decoder.positions.end)
        yield _found("KV cache", detail, "Raise --cache-memory, or pass --kv int8.", unless=not is_short)
    detail = f"it has {'a' if tokenizer.chat_template else 'no'} chat template"
    remedy = "It continues texts. To chat, take an instruction-tuned model."
    yield _found("chat", detail, remedy, unless=tokenizer.chat_template)
    if tokenizer.chat_template:
        dialect = learn(tokenizer, end_tokens(model, tokenizer))
        yield _found("thoughts", dialect.thought_summary)
        remedy = "Models often follow that. For its own syntax, use a template that writes tool_calls."
        yield _found("tool calls", dialect.call_summary, remedy, unless=not dialect.is_unsure)
