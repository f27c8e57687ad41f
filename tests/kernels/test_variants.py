"""Which variants share their bits and what they stored, and what a user is told of those that cannot run."""

from types import SimpleNamespace

import kvpass.kernels.cpu._native as native
import pytest
import torch

import kvpass
from kvpass.cli import checks
from kvpass.kernels import selection
from kvpass.kernels.cpu import variants
from kvpass.kernels.packed import Format
from kvpass.runtime.cache.numerics import kernels_of

import tiny
from ops import PACKED_FORMATS, plain_step, random_matrix, run

EXTENSIONS = {s.name: s.base for s in native.variant_statuses() if s.base and not s.obstacle}
FORMATS = [*PACKED_FORMATS, Format(8, 64, zero=100)]  # no signed byte holds the last one's levels


@pytest.mark.parametrize("variant", [name for name in EXTENSIONS if not name.endswith("bf16")])
@pytest.mark.parametrize("form", FORMATS, ids=range(len(FORMATS)))
def test_an_extension_gives_packed_weights_the_bits_of_its_base(variant, form):
    for tokens, rows, columns, first_row in [(1, 70, 320, 0), (9, 20, 448, 13), (35, 17, 290, 0)]:
        given = {
            "x": torch.randn(tokens, columns),
            "weights": [random_matrix(form, rows, columns, first_row)],
        }
        ours, theirs = (
            run(name, "linear", rows, plain_step(tokens), **given) for name in (variant, EXTENSIONS[variant])
        )
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "weights", "shares"),
    [
        (torch.float32, 32, None, True),
        (torch.float16, 32, None, True),
        (torch.bfloat16, 16, "int8", True),
        (torch.bfloat16, 32, "int8", False),
        (torch.bfloat16, 16, None, False),
    ],
)
def test_amx_shares_stored_blocks_with_avx512_only_where_their_bits_agree(
    tmp_path, dtype, head_dim, weights, shares
):
    def opened(backend):
        model = tiny.model(dtype=dtype, head_dim=head_dim, intermediate_size=128)
        return kvpass.optimize(model, backend=backend, weights=weights, cache_dir=tmp_path, strict=True)

    if "amx" not in tiny.BACKENDS:
        decoder = opened("generic").generate.current_engine().decoder
        decoder.backend.variant = "amx"
        assert kernels_of(decoder) == ("avx512_bf16" if shares else "amx")
        return
    before, after, text = opened("avx512"), opened("amx"), tiny.text(70)
    expected = tiny.answer(before, text)[1]
    kvpass.cache(before).flush()
    assert torch.equal(tiny.answer(after, text)[1], expected) or not shares
    assert (tiny.reuse_of(after).tokens >= 64) == shares


def test_avx_vnni_and_amx_change_nothing_in_the_names_of_packed_weights(monkeypatch):
    backends = {"amx": "amx", "avx512": "avx512_bf16", "avx2": "avx2_vnni", "generic": "generic"}
    monkeypatch.setattr(variants, "native_backends", lambda: backends)
    assert (
        str(variants.rounding_backends()) == "{'avx512': 'avx512_bf16', 'avx2': 'avx2', 'generic': 'generic'}"
    )


@pytest.fixture
def refused_tiles(monkeypatch):
    """A CPU with all that AMX needs, and without AVX-VNNI."""
    statuses = [
        SimpleNamespace(name=name, unit=unit, base=base, has_unit="lacks" not in obstacle, obstacle=obstacle)
        for name, unit, base, obstacle in [
            ("generic", "", "", ""),
            ("avx2", "AVX2", "", ""),
            ("avx2_vnni", "AVX-VNNI", "avx2", "the CPU lacks AVX-VNNI"),
            ("avx512", "AVX-512", "", ""),
            ("avx512_bf16", "AVX-512 BF16", "avx512", ""),
            ("amx", "AMX", "avx512_bf16", "Linux refuses the tiles"),
        ]
    ]
    backends = {"avx512": "avx512_bf16", "avx2": "avx2", "generic": "generic"}
    for module in (checks, selection):
        monkeypatch.setattr(module, "variant_statuses", lambda: statuses)
        monkeypatch.setattr(module, "native_backends", lambda: backends)


def test_doctor_says_which_units_are_used_and_why_not_the_others(refused_tiles):
    units, amx = checks._units("auto")
    assert (
        units.detail == "uses AVX-512, AVX-512 BF16; this backend does not need AVX2; the CPU lacks AVX-VNNI"
    )
    assert amx[:3] == ("AMX", "warning", "the CPU has it, but Linux refuses the tiles")
    assert next(checks._units("avx2")).detail.startswith("uses AVX2; this backend does not need AVX-512, ")


def test_a_backend_that_cannot_run_is_refused_with_the_cause_and_those_that_can(refused_tiles):
    offered = "'auto', 'avx512', 'avx2', 'generic', 'torch'"
    with pytest.raises(
        kvpass.KVPassError, match=f"this CPU: Linux refuses the tiles. Valid values here: {offered}"
    ):
        kvpass.optimize(tiny.model(), backend="amx")
    with pytest.raises(
        kvpass.KVPassError, match=f"'sse' is not supported. Valid values: {offered} on this CPU"
    ):
        kvpass.optimize(tiny.model(), backend="sse")
