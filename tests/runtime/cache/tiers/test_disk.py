"""The disk tier: hits across processes, and at most a warning from any fault."""

import errno
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
import xxhash

import kvpass
from kvpass.kernels.cpu.variants import rounding_backends
from kvpass.runtime.cache.tiers import block_file, fingerprint, folder

import tiny
from tiny import BLOCK_BYTES, KV_FORMATS, reuse_of, text

PROMPT = text(300)


def opened(cache_dir, model=None, **options):
    return kvpass.optimize(model or tiny.model(), cache_dir=cache_dir, strict=True, **options)


def filled(cache_dir, model=None, **options):
    model = opened(cache_dir, model, **options)
    logits = tiny.answer(model, PROMPT)[1]
    kvpass.cache(model).flush()
    return logits


def block_files(cache_dir):
    """First block first."""
    return sorted(cache_dir.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def bytes_in(cache_dir):
    return sum(path.stat().st_size for path in cache_dir.rglob("*") if path.is_file())


def start(script, cache_dir, **environment):
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")])
    setup = "import sys, kvpass, tiny, torch\ntorch.set_num_threads(1)\nfolder = sys.argv[1]\n"
    return subprocess.Popen(
        [sys.executable, "-c", setup + script, cache_dir],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("kv", KV_FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hit_on_disk_gives_the_bits_of_a_cold_run(tmp_path, kv, dtype):
    filled(tmp_path, tiny.model(dtype=dtype, **tiny.ODD), kv=kv)
    later, cold = tiny.warm_and_cold("llama", dtype, {"kv": kv, "cache_dir": tmp_path}, **tiny.ODD)
    for shared in (20, 64, 150, 256, 290, 299):
        prompt, expected = [*PROMPT[:shared], 2, 2], 128 if kv and shared == 150 else shared
        assert torch.equal(tiny.answer(later, prompt)[1], tiny.answer(cold, prompt)[1]), shared
        assert reuse_of(later).tokens == reuse_of(later).disk_tokens == expected
        kvpass.cache(later).clear(disk=False)


def test_what_was_evicted_from_memory_comes_back_from_disk(tmp_path):
    model = opened(tmp_path, cache_memory=5 * BLOCK_BYTES)
    first = [tiny.answer(model, text(300, seed))[1] for seed in range(6)]
    for seed, logits in enumerate(first):
        assert torch.equal(tiny.answer(model, text(300, seed))[1], logits)
        assert reuse_of(model).disk_tokens == 299


def test_another_process_flushes_at_exit_whatever_its_hash_seed_plan_or_model_path(tmp_path):
    tiny.model().save_pretrained(tmp_path / "saved")
    script = """
import time, transformers
from kvpass.runtime.cache.tiers import block_file
write = block_file.write
block_file.write = lambda *args, **kwargs: time.sleep(0.2) or write(*args, **kwargs)
model = transformers.AutoModelForCausalLM.from_pretrained(folder + "/saved")
kvpass.cache(kvpass.optimize(model, cache_dir=folder)).warm(tiny.text(300))
"""
    writer = start(script, tmp_path, PYTHONHASHSEED="7", KVPASS_HOME=str(tmp_path / "plans"))
    assert writer.wait() == 0, writer.stderr.read()
    later, cold = tiny.warm_and_cold(options={"cache_dir": tmp_path})
    assert torch.equal(tiny.answer(later, PROMPT)[1], tiny.answer(cold, PROMPT)[1])
    assert reuse_of(later).disk_tokens == 299


@pytest.mark.slow
def test_processes_share_a_folder_within_its_cap_and_survive_one_being_killed_mid_write(tmp_path):
    cap = 20 * BLOCK_BYTES
    script = f"""
options = dict(cache_dir=folder, cache_disk={cap}, cache_memory={6 * BLOCK_BYTES})
warm, cold = tiny.warm_and_cold(options=options)
for turn in range(70):
    prompt = tiny.text(300, seed=turn * turn % 11)
    assert torch.equal(tiny.answer(warm, prompt)[1], tiny.answer(cold, prompt)[1])
stats = kvpass.cache(warm).stats()
assert stats.disk_tokens and not stats.disk_errors, stats
"""
    dying = """
import os, signal
from kvpass.runtime.cache.tiers import block_file
def write(file, **what):
    file.write(b"KVPASSKV")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
block_file.write = write
kvpass.cache(kvpass.optimize(tiny.model(), cache_dir=folder)).warm(tiny.text(300, seed=99))
"""
    processes = [start(code, tmp_path) for code in (dying, script, script)]
    assert [process.wait() for process in processes] == [-9, 0, 0], [p.stderr.read() for p in processes]
    filled(tmp_path, cache_disk=cap)
    assert cap / 2 < bytes_in(tmp_path) <= cap
    assert {path.name for path in (tmp_path / "kvpass-kv").iterdir() if path.is_file()} <= {"lock", "usage"}


def _one_weight_changed():
    model = tiny.model(vocab_size=1000)
    model.model.embed_tokens.weight.data[777, 5] += 1e-3
    return model


def _with_adapter():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny.model(vocab_size=1000), config).eval()


def _rope(**parameters):
    return lambda: tiny.model(vocab_size=1000, rope_parameters={"rope_theta": 1e4} | parameters)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (_one_weight_changed, {}),
        (_with_adapter, {}),
        (lambda: tiny.model(vocab_size=1000).half(), {}),
        (lambda: tiny.model(vocab_size=1000, rms_norm_eps=1e-2), {}),
        (_rope(rope_type="default", rope_theta=5e4), {}),
        (_rope(rope_type="linear", factor=2.0), {}),
        (lambda: tiny.model(vocab_size=1000), {"kv": "int8"}),
        (lambda: tiny.model(vocab_size=1000), {"backend": "torch"}),
    ],
    ids=["weight", "adapter", "dtype", "eps", "theta", "scaling", "kv", "backend"],
)
def test_blocks_are_not_served_to_anything_that_would_compute_others(tmp_path, make, options):
    filled(tmp_path, tiny.model(vocab_size=1000))
    for model, expected in (
        (opened(tmp_path, make(), **options), 0),
        (opened(tmp_path, tiny.model(vocab_size=1000)), 299),
    ):
        tiny.answer(model, PROMPT)
        assert reuse_of(model).tokens == expected


def test_blocks_are_not_served_to_another_salt_variant_or_numerics_version(tmp_path, monkeypatch):
    filled(tmp_path)
    salted = opened(tmp_path)
    tiny.answer(salted, PROMPT, cache_salt="tenant")
    models = [opened(tmp_path, backend=name) for name in list(rounding_backends())[1:]]
    monkeypatch.setattr(fingerprint, "NUMERICS_VERSION", -1)
    for model in [*models, opened(tmp_path)]:
        tiny.answer(model, PROMPT)
        assert reuse_of(model).tokens == reuse_of(salted).tokens == 0


def test_an_edit_too_sparse_for_a_call_to_notice_never_reaches_the_folder(tmp_path):
    def make():
        return tiny.model(vocab_size=5000)

    prompt, edited, fresh = [4321] * 100, opened(tmp_path, make()), kvpass.optimize(make())
    for model in (edited, fresh):
        model.model.embed_tokens.weight.data[4321, 7] += 5
    tiny.answer(edited, prompt)
    kvpass.cache(edited).flush()
    tiny.answer(original := opened(tmp_path, make()), prompt)
    assert reuse_of(original).tokens == 0
    # The writer's finding is not lost: the edited model goes on under its own name.
    assert torch.equal(tiny.answer(edited, prompt)[1], tiny.answer(fresh, prompt)[1])
    kvpass.cache(edited).flush()
    assert len(block_files(tmp_path)) == 4


def test_a_cap_too_small_for_a_block_is_a_warning(tmp_path, caplog):
    filled(tmp_path, cache_disk=BLOCK_BYTES)
    assert "cache_disk is too small" in caplog.text


def test_an_adapter_that_is_switched_back_on_finds_its_blocks_again(tmp_path):
    model = opened(tmp_path, _with_adapter())
    adapted = tiny.answer(model, PROMPT)[1]
    with model.disable_adapter():
        assert not torch.equal(tiny.answer(model, PROMPT)[1], adapted)
        assert reuse_of(model).tokens == 0
    kvpass.cache(model).flush()
    kvpass.cache(model).clear(disk=False)
    assert torch.equal(tiny.answer(model, PROMPT)[1], adapted)
    assert reuse_of(model).disk_tokens == 299


def _flip(offset):
    return lambda data: data[:offset] + bytes([data[offset] ^ 4]) + data[offset:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:20],
    "cut in the tokens": lambda data: data[:50],
    "cut in the payload": lambda data: data[: len(data) // 2],
    "cut in the checksum": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "zeros": lambda data: bytes(len(data)),
    **{f"bit at {offset}": _flip(offset) for offset in (0, 12, 15, 22, 30, 41, 3000, -1)},
    "newer version": lambda data: data[:8] + struct.pack("<I", 2) + data[12:],
}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """A filled folder, and the logits that it gives."""
    return (cache_dir := tmp_path_factory.mktemp("intact")), filled(cache_dir)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("block", [1, 4], ids=["full", "partial"])
def test_a_damaged_file_is_one_warning_and_is_replaced(intact, tmp_path, caplog, damage, block):
    source, expected = intact
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    path = block_files(tmp_path)[block]
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    model = opened(tmp_path)
    for reused in (64 * block, 299):
        assert torch.equal(tiny.answer(model, PROMPT)[1], expected)
        assert reuse_of(model).tokens == reuse_of(model).disk_tokens == reused
        kvpass.cache(model).flush()
        kvpass.cache(model).clear(disk=False)
    [warning] = caplog.messages
    assert ("format version 2" if damage == "newer version" else "is damaged") in warning


def test_a_whole_file_under_anothers_name_is_not_served(tmp_path):
    expected = filled(tmp_path)
    first, second, *_ = block_files(tmp_path)
    shutil.copy(first, second)
    model = opened(tmp_path)
    assert torch.equal(tiny.answer(model, PROMPT)[1], expected)
    assert reuse_of(model).tokens == 64


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_disk_is_one_warning_and_is_still_read(tmp_path, monkeypatch, caplog, number):
    expected, files = filled(tmp_path), block_files(tmp_path)

    def failing(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(*(block_file, "write") if number == errno.ENOSPC else (os, "open"), failing)
    model = opened(tmp_path)
    for seed in (1, 2):
        tiny.answer(model, text(200, seed))
    assert torch.equal(tiny.answer(model, PROMPT)[1], expected)
    kvpass.cache(model).flush()
    monkeypatch.undo()
    assert reuse_of(model).disk_tokens == 299 and kvpass.cache(model).stats().disk_errors >= 2
    assert len(caplog.messages) == 1 and os.strerror(number) in caplog.text
    assert set(block_files(tmp_path)) == set(files) and not list(tmp_path.rglob("unfinished"))


def test_a_folder_that_cannot_be_made_is_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    optimized, baseline = tiny.pair(options={"cache_dir": tmp_path / "file" / "cache"})
    tiny.assert_parity(optimized, baseline, tiny.prompts(200))
    kvpass.cache(optimized).flush()
    assert len(caplog.messages) == 1


def test_a_folder_deleted_mid_run_is_made_and_filled_again(tmp_path):
    model = opened(tmp_path / "cache")
    expected = tiny.answer(model, PROMPT)[1]
    kvpass.cache(model).flush()
    shutil.rmtree(tmp_path / "cache")
    tiny.answer(model, text(200, seed=1))
    assert torch.equal(tiny.answer(model, PROMPT)[1], expected)
    later = opened(tmp_path / "cache")
    assert torch.equal(tiny.answer(later, PROMPT)[1], expected) and reuse_of(later).disk_tokens == 299


def test_a_lock_that_is_never_let_go_is_a_warning_and_is_waited_for_once(tmp_path, monkeypatch, caplog):
    waits, real = [], folder.FileLock
    with folder.Folder(tmp_path, 1 << 20).locked():
        monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.05)
        monkeypatch.setattr(folder, "FileLock", lambda *a, **k: waits.append(k["timeout"]) or real(*a, **k))
        model = opened(tmp_path)
        for _ in range(3):
            tiny.answer(model, PROMPT)
        kvpass.cache(model).flush()
    assert waits == [0.05, 0, 0] and len(caplog.messages) == 1 and not block_files(tmp_path)
    tiny.answer(model, PROMPT)
    kvpass.cache(model).flush()
    assert len(block_files(tmp_path)) == 5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_has_a_cache_and_a_writer_of_its_own(tmp_path):
    # Together, their addresses are several times the machine's memory.
    model, *_ = (opened(tmp_path, kv="int8", cache_memory="1TiB") for _ in range(3))
    expected = tiny.answer(model, PROMPT)[1]
    kvpass.cache(model).flush()

    def work():
        assert torch.equal(tiny.answer(model, PROMPT)[1], expected) and reuse_of(model).tokens == 299
        tiny.answer(model, text(300, seed=1))
        kvpass.cache(model).flush()
        kvpass.cache(model).clear(disk=False)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0 and torch.equal(tiny.answer(model, PROMPT)[1], expected)
    tiny.answer(model, text(300, seed=1))
    assert reuse_of(model).disk_tokens == 299


def test_a_block_is_not_reused_before_it_is_written(tmp_path, monkeypatch):
    real = block_file.write
    monkeypatch.setattr(
        block_file, "write", lambda *args, **kwargs: time.sleep(0.03) or real(*args, **kwargs)
    )
    model = opened(tmp_path, cache_memory=5 * BLOCK_BYTES)
    expected = tiny.answer(model, PROMPT)[1]
    tiny.answer(model, text(300, seed=1))
    later = opened(tmp_path)
    assert torch.equal(tiny.answer(later, PROMPT)[1], expected) and reuse_of(later).disk_tokens == 299


def test_eviction_keeps_to_the_cap_takes_leaves_first_and_spares_other_files(tmp_path):
    cap = 9 * BLOCK_BYTES
    filled(tmp_path, cache_disk=cap)
    own = block_files(tmp_path)[0]
    others = [tmp_path / own.name, own.parent / "notes.txt", own.parent.parent / "old.kv"]
    for path in others:
        path.write_text("mine")
        os.utime(path, (0, 0))
    (own.parent.parent / "zz").symlink_to(tmp_path)

    model, sizes = opened(tmp_path, cache_disk=cap), []
    for prompt in (text(300, seed=1), PROMPT, text(2000, seed=2), text(2000, seed=2)):
        tiny.answer(model, prompt)
        kvpass.cache(model).clear(disk=False)
        kvpass.cache(model).flush()
        sizes.append(reuse_of(model).disk_tokens)
        assert kvpass.cache(model).stats().disk_bytes <= cap
    assert sizes == [0, 3 * 64, 0, 7 * 64]
    kvpass.cache(model).clear()
    assert [path.read_text() for path in others] == ["mine"] * 3


@pytest.mark.parametrize("record", [b"", b"0 1", b"\xff" * 99])
def test_a_damaged_usage_record_does_not_break_the_cap(tmp_path, record):
    model = opened(tmp_path, cache_disk=9 * BLOCK_BYTES)
    for seed in range(4):
        tiny.answer(model, text(300, seed))
        kvpass.cache(model).flush()
        (tmp_path / "kvpass-kv" / "usage").write_bytes(record)
    assert bytes_in(tmp_path) <= 9 * BLOCK_BYTES


def test_a_chat_leaves_no_stale_ends_on_disk(tmp_path):
    model, history = opened(tmp_path), text(30)
    for turn in range(8):
        history = tiny.answer(model, history + text(20, seed=turn + 1), new=9)[0]
    kvpass.cache(model).flush()
    assert len(block_files(tmp_path)) == -(-(len(history) - 1) // 64)


def test_clear_removes_this_models_files_alone(tmp_path):
    filled(tmp_path, tiny.model(seed=1))
    theirs = set(block_files(tmp_path))
    model = opened(tmp_path)
    tiny.answer(model, PROMPT)
    kvpass.cache(model).flush()
    (leftover := tmp_path / "kvpass-kv" / "unfinished").touch()
    kvpass.cache(model).clear()
    assert set(block_files(tmp_path)) == theirs and not leftover.exists()


def test_only_the_owner_can_read_and_anothers_folder_is_not_trusted(tmp_path, monkeypatch, caplog):
    (tmp_path / "kvpass-kv").mkdir(mode=0o755)
    umask = os.umask(0)
    try:
        filled(tmp_path)
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    model = opened(tmp_path)
    tiny.answer(model, PROMPT)
    kvpass.cache(model).flush()
    assert reuse_of(model).tokens == 0 and "belongs to another user" in caplog.text


def test_another_users_link_leads_the_writer_to_no_folder_of_ours(tmp_path, monkeypatch, caplog):
    (ours := tmp_path / "ours").mkdir()
    (ours / "usage").write_text("mine")
    (tmp_path / "kvpass-kv").symlink_to(ours)
    lstat = Path.lstat
    monkeypatch.setattr(
        Path, "lstat", lambda path: os.stat_result((*lstat(path)[:4], os.geteuid() + 1, *lstat(path)[5:]))
    )
    filled(tmp_path)
    assert [path.read_text() for path in ours.iterdir()] == ["mine"] and "another user" in caplog.text


@pytest.mark.filterwarnings("ignore::kvpass.FallbackWarning")
def test_clear_removes_the_prompts_of_every_state_that_the_model_was_in(tmp_path):
    filled(tmp_path, tiny.model(seed=1))
    others, model = block_files(tmp_path), kvpass.optimize(tiny.model(), cache_dir=tmp_path)
    for _ in range(2):
        model.model.norm.weight.data.mul_(2)
        tiny.answer(model, PROMPT)
        kvpass.cache(model).flush()
    assert len(block_files(tmp_path)) == 15
    model.model.register_forward_hook(lambda *_: None)
    kvpass.cache(model).clear()
    assert block_files(tmp_path) == others


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = opened("käche dir")
    monkeypatch.chdir(tmp_path.parent)
    tiny.answer(model, PROMPT)
    kvpass.cache(model).flush()
    assert len(block_files(tmp_path / "käche dir")) == 5


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"cache_dir": 3}, "not a path"),
        ({"cache_dir": ""}, "not a path"),
        ({"cache_dir": __file__}, "is a file"),
        ({"cache_dir": "cache", "reuse": "off"}, "no use"),
        ({"cache_dir": "cache", "cache_disk": "lots"}, "not a size"),
        ({"cache_disk": "1GiB"}, "cache_dir, which is not set"),
    ],
)
def test_options_that_cannot_work_are_refused(options, complaint):
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.Options(**options)


def test_a_file_is_laid_out_as_the_docs_say(tmp_path):
    model = opened(tmp_path)
    returned = tiny.cache_of(tiny.detailed(model, tiny.batch([[7, 40, 9]]), max_new_tokens=1))
    kvpass.cache(model).flush()
    [path] = block_files(tmp_path)
    data = path.read_bytes()
    parts = [part for layer in returned.layers for part in (layer.keys.mT, layer.values)]
    payload = b"".join(part.contiguous().numpy().tobytes() for part in parts)
    assert path.name.split("-")[2] == "789"
    assert struct.unpack_from("<8sIIQ", data) == (b"KVPASSKV", 1, 3, len(payload))
    assert data[40:] == struct.pack("<3I", 7, 40, 9) + payload + xxhash.xxh3_128_digest(data[:-16])
