"""The emulated tiles, and how the `amx` variant gets and leaves them. It needs the emulated build."""

import ctypes
import os
import signal
import subprocess
import sys

import kvpass.kernels.cpu._native as native
import pytest
import torch

from emulated_tiles import BF16, SIGNED, UNSIGNED, config_of, library, loaded_config, take_counts
from ops import OWN_FORMATS, plain_step, random_matrix, run

FULL = config_of(*[(16, 64)] * 3)


@pytest.fixture(autouse=True)
def released():
    assert native.supported_variants()[0] == "amx"
    yield
    library.tiles_load_config(bytes(64))


def product(factors, sums, left, right):
    library.tiles_load_config(FULL)
    for tile, rows in enumerate((sums := sums.clone(), left, right)):
        library.tiles_load(tile, ctypes.c_void_p(rows.data_ptr()))
    library.tiles_multiply(factors, 0, 1, 2)
    library.tiles_store(0, ctypes.c_void_p(sums.data_ptr()))
    return sums


def in_a_new_process(code, machine=""):
    start = "from emulated_tiles import *; variants = native.supported_variants(); "
    environment = os.environ | {"KVPASS_EMULATED_TILES": machine}
    return subprocess.run(
        [sys.executable, "-c", start + code], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("size", [1.0, 2.0**-63], ids=["plain", "denormal"])
def test_a_bf16_product_is_two_chains_from_zero_with_denormals_flushed(size):
    def flushed(x):
        return x.float() * (x.abs() >= 2.0**-126)

    left, right = ((torch.randn(16, 16, 2) * size).bfloat16() for _ in range(2))
    sums, chains = torch.randn(16, 16) * size**2, torch.zeros(16, 16, 2)
    for k in range(16):
        chains = flushed(left[:, None, k].double() * right[k].double() + chains)
    expected = flushed(flushed(sums) + flushed(chains[..., 0] + chains[..., 1]))
    assert torch.equal(product(BF16, sums, left, right), expected)


@pytest.mark.parametrize(("factors", "dtype"), [(SIGNED, torch.int8), (UNSIGNED, torch.uint8)])
def test_a_product_of_bytes_is_exact(factors, dtype):
    left, right = torch.randint(256, (2, 16, 16, 4), dtype=torch.uint8)
    left, right, sums = left.view(torch.int8), right.view(dtype), torch.randint(-999, 999, (16, 16)).int()
    expected = sums + torch.einsum("mki,kni->mn", left.int(), right.int())
    assert torch.equal(product(factors, sums, left, right), expected)


@pytest.mark.parametrize(
    ("config", "tiles", "fault", "rule"),
    [
        (bytes(64), (0, 1, 2), signal.SIGILL, "no configuration"),
        (FULL, (0, 1, 3), signal.SIGILL, "not configured"),
        (FULL, (0, 1, 1), signal.SIGILL, "twice"),
        (FULL, (0, 1, 0), signal.SIGILL, "twice"),
        (config_of((16, 64), (8, 64), (16, 64)), (0, 1, 2), signal.SIGILL, "do not match"),
        (config_of((16, 64), (16, 32), (16, 64)), (0, 1, 2), signal.SIGILL, "do not match"),
        (config_of((16, 64), (16, 64), (16, 32)), (0, 1, 2), signal.SIGILL, "do not match"),
        (config_of((16, 6), (16, 64), (16, 6)), (0, 1, 2), signal.SIGILL, "whole words"),
        (config_of((17, 64)), (0, 1, 2), signal.SIGSEGV, "not valid"),
        (config_of((16, 68)), (0, 1, 2), signal.SIGSEGV, "not valid"),
        (config_of((16, 0)), (0, 1, 2), signal.SIGSEGV, "not valid"),
        (config_of(*[(16, 64)] * 9), (0, 1, 2), signal.SIGSEGV, "not valid"),
        (config_of((16, 64), palette=2), (0, 1, 2), signal.SIGSEGV, "not valid"),
        (FULL[:5] + b"\1" + FULL[6:], (0, 1, 2), signal.SIGSEGV, "not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_emulation_faults_where_the_hardware_does(config, tiles, fault, rule):
    done = in_a_new_process(f"library.tiles_load_config({config}); library.tiles_multiply(BF16, *{tiles})")
    assert done.returncode == -fault and rule in done.stderr


@pytest.mark.parametrize(
    ("machine", "cause"), [("refused", "Linux refuses"), ("faulting", "faulted"), ("wrong", "wrong sums")]
)
def test_tiles_that_cannot_be_used_leave_the_next_variant_and_the_signals_as_they_were(machine, cause):
    code = "print(variants[0], native.variant_statuses()[-1].obstacle, flush=True); ctypes.string_at(0)"
    done = in_a_new_process(code, machine)
    assert done.stdout.startswith("avx512_bf16 ") and cause in done.stdout
    assert done.returncode == -signal.SIGSEGV


def linear(tokens, weight):
    x = torch.ones(tokens, weight.shape[1])
    return run("amx", "linear", len(weight), plain_step(tokens), x=x, weights=[weight], round_inputs=True)


@pytest.mark.parametrize("config", [bytes(64), config_of((3, 8), (5, 12))], ids=["none", "another's"])
def test_a_thread_keeps_its_own_configuration_and_it_changes_no_result(config):
    weight = torch.randn(20, 64).bfloat16()
    expected = linear(3, weight)
    library.tiles_load_config(config)
    assert torch.equal(linear(3, weight), expected) and loaded_config() == config


@pytest.mark.parametrize(
    ("tokens", "is_packed", "multiplies", "loads_each"),
    [
        (1, False, 64, 2),
        (16, False, 64, 2),
        (64, False, 256, 1.25),
        (128, False, 512, 1),
        (7, True, 0, 0),
        (128, True, 256, 1.25),
    ],
)
def test_no_tile_is_multiplied_or_loaded_in_vain(tokens, is_packed, multiplies, loads_each):
    take_counts()
    linear(tokens, random_matrix(OWN_FORMATS[0], 64, 512) if is_packed else torch.randn(64, 512).bfloat16())
    counts = take_counts()
    assert (counts.multiplies, counts.loads) == (multiplies, multiplies * loads_each)
