"""A pytest plugin. Of the tests that name a variant or a backend, it keeps those of emulated kernels.

`avx512` has all the kernels. The other emulated variants leave all but some products to their bases.
"""

import re

from hypothesis import settings

_PACKED, _BF16 = "packed|not_finite|experts_give", "may_round|test_bf16_products|any_company.*(True|bf16)"
_OWN_TESTS = {
    "avx512": "test_native_ops|test_routing|test_float_mode",
    "avx2_vnni": _PACKED,
    "avx512_vnni": _PACKED,
    "avx512_bf16": _BF16,
    "amx": f"{_PACKED}|{_BF16}",
}
_OF_MODELS = {"amx": "wide_heads|through_a_tree.None-dtype1", "avx512": "wide_heads"}


def pytest_configure():
    settings.register_profile("emulated", settings(), max_examples=10)
    settings.load_profile("emulated")


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_wanted, items)


def _is_wanted(item):
    if item.path.name.startswith("check_") or item.path.name == "test_variants.py":
        return True
    given = item.callspec.params if hasattr(item, "callspec") else {}
    pattern = _OWN_TESTS.get(given.get("variant")) or _OF_MODELS.get(given.get("backend"))
    return bool(pattern and re.search(pattern, item.nodeid))
