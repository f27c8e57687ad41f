"""A write to any one value is seen, with and without the kernel's help."""

import mmap
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvpass.weights.file_stamp import FileStamp
from kvpass.weights.watch import Watch

import forking
import tiny

COUNT = 300_001  # of floats: its ends share pages with other memory


def test_a_write_to_any_one_value_is_seen(watching):
    tensors = [torch.zeros(COUNT), torch.zeros(7), torch.zeros(600, 600).T[3:, 5:]]

    @given(st.sampled_from(tensors), st.floats(0, 1))
    def check(tensor, share):
        watch = Watch(tensors)
        assert watch.holds(tensors) and watch.holds(tensors)
        tensor.numpy()[tuple(int(share * (size - 1)) for size in tensor.shape)] += 1
        assert not watch.holds(tensors)

    check()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_without_plain_memory_do_no_harm():
    odd = [torch.nn.UninitializedParameter(), torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])]
    odd += [torch.eye(2).to_sparse(), torch.empty(3, device="meta"), torch.empty(0)]
    assert Watch(odd).holds(odd)


def test_reading_is_no_change(watching):
    tensor = torch.randn(COUNT)
    watch = Watch([tensor])
    tensor.sum(), tensor.numpy().tobytes()
    assert watch.holds([tensor])


def test_a_new_watch_hides_no_write_from_an_older_one_nor_does_its_end(watching):
    tensor = torch.zeros(COUNT)
    older, other = Watch([tensor]), Watch([tensor])
    del other
    assert older.holds([tensor])
    tensor.numpy()[COUNT // 2] = 1
    newer = Watch([tensor])
    assert not older.holds([tensor]) and newer.holds([tensor])


def test_a_write_by_the_kernel_is_seen(watching, tmp_path):
    tensor = torch.zeros(COUNT)
    watch = Watch([tensor])
    (tmp_path / "ones").write_bytes(b"\1" * 4)
    with (tmp_path / "ones").open("rb", buffering=0) as file:
        file.readinto(tensor.numpy()[COUNT // 2 :])
    assert not watch.holds([tensor])


def test_pages_that_were_given_back_are_a_change(watching):
    memory = mmap.mmap(-1, 4 * COUNT, mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
    watch = Watch([tensor])
    memory.madvise(mmap.MADV_DONTNEED, 16 * mmap.PAGESIZE, mmap.PAGESIZE)
    assert watch.holds([tensor]) == bool(tensor.all())


def test_a_loaded_checkpoint_is_watched_without_being_read(watching, tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(4 * COUNT))
    tensor = torch.from_file(str(path), shared=False, size=COUNT)
    watch = Watch([tensor])
    is_spared = watching != "hashes" and FileStamp(str(path)).is_reliable
    assert (sum(map(len, watch._hashed)) < mmap.PAGESIZE) == is_spared
    assert not tensor.any() and watch.holds([tensor])
    for _ in range(2):
        tensor.numpy()[COUNT // 2] += 1
        assert not watch.holds([tensor])
        watch = Watch([tensor])


@pytest.mark.parametrize("through", ["write", "a mapping that was already open"])
def test_a_write_to_the_file_that_a_tensor_maps_is_seen(watching, tmp_path, through):
    (path := tmp_path / "weights").write_bytes(bytes(4 * COUNT))
    tensor = torch.from_file(str(path), shared=False, size=COUNT)
    if through == "write":
        watch = Watch([tensor])
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\1" * 4, 2 * COUNT)
    else:
        (other := torch.from_file(str(path), shared=True, size=COUNT)).zero_()
        watch = Watch([tensor])
        other[COUNT // 2] = 1
    assert tensor.any() and not watch.holds([tensor])


def test_a_write_by_another_process_is_seen_only_if_the_memory_is_shared(watching):
    own, shared = torch.zeros(COUNT), torch.zeros(COUNT).share_memory_()
    of_own, of_shared = Watch([own]), Watch([shared])

    def write():
        assert of_own.holds([own])
        own.numpy()[COUNT // 2] = shared.numpy()[COUNT // 2] = 1
        assert not of_own.holds([own])

    forking.succeeds(write)
    assert of_own.holds([own]) and not of_shared.holds([shared])


@pytest.mark.triton
def test_the_digest_on_a_device_shows_one_changed_byte_and_two_swapped_words():
    from kvpass.kernels.triton import digest
    from kvpass.kernels.triton.digest import digests

    whole = torch.randint(256, (40_000,), dtype=torch.uint8, device=tiny.TRITON_DEVICE)
    runs = [whole, whole[1:9000]]
    seen = [digests(runs), digests([run.clone() for run in runs])]
    assert seen[0] == seen[1]
    whole[8999] ^= 1
    seen.append(digests(runs))
    whole[4:12] = whole[4:12].roll(4)
    seen.append(digests(runs))
    assert all(len(set(of_run)) == 3 for of_run in zip(*seen, strict=True))
    assert digest._has_kernel[whole.device]


@pytest.mark.triton
@pytest.mark.parametrize("kernel", [lambda out, runs: [], lambda out, runs: 1 / 0], ids=["wrong", "failing"])
def test_torch_gives_the_same_digests_where_their_kernel_fails(monkeypatch, kernel):
    from kvpass.kernels.triton import digest

    whole = torch.randint(256, (70_000,), dtype=torch.uint8, device=tiny.TRITON_DEVICE)
    expected = digest.digests(runs := [whole, whole[1:9000], whole[8:24]])
    monkeypatch.setattr(digest, "_has_kernel", {})
    monkeypatch.setattr(digest, "launches_for", kernel)
    assert digest.digests(runs) == expected and len(set(expected)) == 3
