"""A pytest plugin. Of the tests that name a variant or a backend, it keeps those of emulated kernels.

`avx512` has all the kernels. The other emulated variants leave all but some products to their bases.
"""

import re

from hypothesis import settings

_PACKED = "packed|not_finite|experts_give"
_BF16 = "may_round|test_bf16_products|any_company.*(True|bf16)|test_scoring.*(latent|dtype1)"
_OWN_TESTS = {
    "avx512": "test_native_ops|test_routing|test_float_mode",
    "avx2_vnni": _PACKED,
    "avx512_vnni": _PACKED,
    "avx512_bf16": _BF16,
    "amx": f"{_PACKED}|{_BF16}",
}
# Whole models in bf16: against transformers, and in any batch, on any threads, on a hit and in a draft.
_OF_MODELS = (
    "16_bit_model.llama-dtype0|odd_sizes_work_on_every_backend.dtype1|wide_heads|thread_count.llama-dtype1|"
    "cold_run.llama.*None|through_a_tree.*dtype1"
)
# These name neither, or run on "auto", which is amx.
_ALWAYS = "/check_|test_variants.py|neighbours_chunks_drafts_or_threads"


def pytest_configure():
    settings.register_profile("emulated", settings(), max_examples=10)
    settings.load_profile("emulated")


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_wanted, items)


def _is_wanted(item):
    if re.search(_ALWAYS, item.nodeid):
        return True
    given = item.callspec.params if hasattr(item, "callspec") else {}
    pattern = (
        _OF_MODELS if given.get("backend") in ("amx", "avx512") else _OWN_TESTS.get(given.get("variant"))
    )
    return bool(pattern and re.search(pattern, item.nodeid))
