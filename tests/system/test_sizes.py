import pytest
import torch

from kvpass.system import sizes


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("123", 123),
        ("2GiB", 2 << 30),
        (" 1.5 mb ", 1_500_000),
        ("64kib", 65536),
    ],
)
def test_sizes_are_read_as_people_write_them(size, expected):
    assert sizes.parse_size(size) == expected


def test_a_containers_limit_bounds_the_free_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(sizes, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\nfile_mapped 200\n")
    (tmp_path / "memory.max").write_text("1500\n")
    assert sizes.free_memory(torch.device("cpu")) == 1000
    (tmp_path / "memory.max").write_text("max\n")
    assert sizes.free_memory(torch.device("cpu")) > 1 << 20
