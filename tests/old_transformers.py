"""A pytest plugin that skips what an older transformers rules out. docs/reference/platforms.md lists it."""

import re

import pytest

_REASONS = {
    r"test_long_rope\.py|past_the_rope_switch": "its longrope cannot be captured, and falls back",
    r"test_hybrids\.py.*\[mamba[]-]": "its Mamba reads pads and has a cache of its own, and falls back",
    r"test_experts\.py.*\[transposed": "its Aria falls back",
    r"test_attention_that_leaves_o.*\[indexed": "its DeepSeek-V3.2 falls back",
    r"test_other_families_need_no_code_of_their_own\[falcon\]": "its Falcon's attention runs on torch",
    r"test_experts_are_written_under.*mixtral": "it saves those experts under other names",
    r"test_load_reads_an_adapter_alone|test_an_adapter_that_changes_its_base.*copies|"
    r"test_adapters_with_and_without_copies": "it loads no modules_to_save",
    r"test_the_image_example": "its image processor needs torchvision",
}


def pytest_runtest_setup(item):
    import tiny  # after conftest has set the environment

    for pattern, reason in () if tiny.IS_RECENT else _REASONS.items():
        if re.search(pattern, item.nodeid):
            pytest.skip(f"On this transformers, {reason}.")
