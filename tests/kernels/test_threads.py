"""A step gets torch's threads as far as there are cores for them."""

import itertools
import math
import os
import types

import pytest
import torch

import kvpass
from kvpass.kernels.cpu import contention, threads
from kvpass.kernels.cpu.contention import Contention
from kvpass.kernels.cpu.extension import native
from kvpass.runtime.parallel import setup as parallel_setup
from kvpass.system.cgroups import cpu_quota

import forking
import tiny

# As they are before conftest.py lets every test have the threads that it asks for.
USABLE_CPUS, USUAL_WAITING = threads.usable_cpus, contention._USUAL_WAITING
V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


@pytest.fixture(autouse=True)
def following_the_cores(monkeypatch):
    monkeypatch.setattr(threads, "usable_cpus", USABLE_CPUS)
    monkeypatch.setattr(contention, "_USUAL_WAITING", USUAL_WAITING)
    monkeypatch.setattr(threads, "team", threads._Team())


@pytest.fixture
def machine(monkeypatch):
    """Four cores, with a clock that moves whenever it is read, and so many threads waiting for a core."""
    state, clock = types.SimpleNamespace(waiting=0.0, asked_at=0.0, now=0.0), itertools.count()

    def monotonic():
        state.now = 0.01 * next(clock)
        return state.now

    def seconds_without_a_core(size):
        since, state.asked_at = state.asked_at, state.now
        return min(state.waiting, size - 1) * (state.now - since)

    monkeypatch.setattr(threads, "time", types.SimpleNamespace(monotonic=monotonic))
    monkeypatch.setattr(threads, "usable_cpus", lambda: 4)
    monkeypatch.setattr(native, "seconds_without_a_core", seconds_without_a_core)
    return state


@pytest.mark.parametrize(
    ("membership", "root", "system", "files", "quota"),
    [
        ("0::/", "/", V2, {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", "/", V2, {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/../other", "/", V2, {"cpu.max": "100000 100000"}, math.inf),
        ("0::/", "/", V2, {"cpu.max": "nonsense"}, math.inf),
        ("3:cpu,cpuacct:/a", "/", V1, {"a/cpu.cfs_quota_us": "50000", "a/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu,cpuacct:/box", "/box", V1, {"cpu.cfs_quota_us": "3000", "cpu.cfs_period_us": "1000"}, 3),
        ("3:cpu,cpuacct:/", "/", V1, {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_a_group_and_those_above(tmp_path, membership, root, system, files, quota):
    for name, text in files.items():
        (path := tmp_path / "the groups" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (tmp_path / "cgroup").write_text(f"9:name=systemd:/\n{membership}\n")
    mounts = ["1 0 8:1 / / rw - ext4 /dev/sda rw", rf"2 1 0:9 {root} {tmp_path}/the\040groups rw - {system}"]
    (tmp_path / "mountinfo").write_text("\n".join(mounts))
    assert cpu_quota(tmp_path) == quota


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) == math.inf


def test_a_part_of_a_cpu_counts_as_one(monkeypatch):
    monkeypatch.setattr(threads, "_recent_quota", lambda second: 0.5)
    assert threads.usable_cpus() == 1


def test_the_ranks_on_a_machine_share_its_quota(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4096), raising=False)
    monkeypatch.setattr(parallel_setup, "cpu_quota", lambda: 6)
    torch.set_num_threads(32)
    parallel_setup.share_cores()
    assert torch.get_num_threads() == 3


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="there are no affinity masks")
def test_a_step_follows_the_affinity_mask():
    def in_child():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        torch.set_num_threads(32)
        assert threads.team.resize(512) == 1

    forking.succeeds(in_child)


def test_a_team_gives_up_the_threads_that_wait_and_tries_again_ever_less_often():
    team, tries, size = Contention(), [], 16
    for now in (0.05 * window for window in range(200)):
        tries += [now] * (size > 8)
        team.observe(now, size, waiting=max(0, size - 8), most=16)
        size = min(16, team.limit)
        assert size >= 8
    gaps = [later - earlier for earlier, later in itertools.pairwise(tries)]
    assert gaps[0] < 0.3 and 1.5 < gaps[-1] < 2


def test_a_large_team_keeps_its_threads_through_short_waits():
    (team := Contention()).observe(0, 64, waiting=0.2, most=64)
    assert team.limit >= 64


def test_short_steps_yield_cores_that_others_want_and_take_them_back(machine):
    def sizes(steps, rows=1):
        for _ in range(steps):
            yield threads.team.resize(rows)
            threads.team.ran_at = threads.time.monotonic()

    torch.set_num_threads(32)
    assert set(sizes(20)) == {4}
    machine.waiting = 3
    shared = list(sizes(200))
    assert shared.count(1) > 0.8 * len(shared)
    assert set(sizes(1, rows=512)) == {4}
    machine.waiting = 0
    assert list(sizes(200))[-1] == 4


def test_the_bits_stay_as_the_team_changes_and_torch_gets_its_count_back(machine):
    model, seen = kvpass.optimize(tiny.model(), strict=True, reuse="off", speculate="off"), []

    def watch(ids, scores):
        seen.append(torch.get_num_threads())
        machine.waiting = 3 * (len(seen) > 3)
        return scores

    def fail(ids, scores):
        raise ZeroDivisionError

    inputs, settings = tiny.prompts(70, 9), {"eos_token_id": None, "use_cache": False}
    alone = tiny.logits(model, inputs, **settings)
    torch.set_num_threads(32)
    assert torch.equal(tiny.logits(model, inputs, logits_processor=[watch], **settings), alone)
    assert (max(seen), min(seen), torch.get_num_threads()) == (4, 1, 32)
    with pytest.raises(ZeroDivisionError):
        model.generate(**inputs, logits_processor=[fail], max_new_tokens=2)
    assert torch.get_num_threads() == 32


def test_a_count_that_a_callback_sets_stays(machine):
    torch.set_num_threads(32)
    with threads.torch_on_the_same_threads():
        torch.set_num_threads(3)
        assert threads.team.resize(1) == 3
    assert torch.get_num_threads() == 3
