import pytest
import torch

from kvpass.system import cgroups, sizes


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


@pytest.mark.parametrize(
    ("membership", "system", "limit", "usage"),
    [
        ("0::", "cgroup2 none rw", "memory.max", "anon 300\nfile 5000\nfile_mapped 200\n"),
        (
            "4:memory:",
            "cgroup none rw,memory",
            "memory.limit_in_bytes",
            "total_rss 300\ntotal_mapped_file 200",
        ),
    ],
)
@pytest.mark.parametrize("group", ["", "job", "job/step"])
def test_the_limit_of_any_group_above_bounds_the_free_memory(
    monkeypatch, tmp_path, membership, system, limit, usage, group
):
    monkeypatch.setattr(sizes, "memory_left", lambda: cgroups.memory_left(tmp_path))
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"{membership}/job/step\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 / {tmp_path} rw - {system}\n")
    (tmp_path / group / "memory.stat").write_text(usage)
    (tmp_path / group / limit).write_text("1500\n")
    assert sizes.free_memory(torch.device("cpu")) == 1000
    (tmp_path / group / limit).write_text("max\n")
    assert sizes.free_memory(torch.device("cpu")) > 1 << 20
