"""Jobs of several real processes."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import launching
import pytest

ON_RANKS = Path(__file__).parent / "on_ranks"
PYTEST = "-m", "pytest", "-q", "-x", "--tb=short", "-p", "no:cacheprovider"


def assert_all_pass(output, ranks):
    assert len(re.findall(r"\d+ passed", output)) == ranks, output


def test_data_and_tensor_parallel(tmp_path):
    """accelerate makes this job's process group. In the jobs below, kvpass does."""
    files = ON_RANKS / "data.py", ON_RANKS / "tensor.py"
    assert_all_pass(launching.torchrun(2, *PYTEST, *files, "-m", "not slow", SHARED_FOLDER=str(tmp_path)), 2)


@pytest.mark.slow
def test_tensor_parallel_at_length():
    assert_all_pass(launching.torchrun(2, *PYTEST, ON_RANKS / "tensor.py", "-m", "slow"), 2)


@pytest.mark.slow
def test_tensor_parallel_on_three_ranks():
    assert_all_pass(
        launching.torchrun(3, *PYTEST, ON_RANKS / "tensor.py", "-k", "llama or (clock and int8)"), 3
    )


@pytest.mark.parametrize("how", ["killed", "interrupted"])
@pytest.mark.slow
def test_a_rank_that_stops_within_a_step_ends_the_other_with_an_error(how):
    """With no launcher, which would end the other itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    job |= launching.ENVIRONMENT | {"PYTHONPATH": str(launching.ROOT / "tests"), "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, ON_RANKS / "dying.py", how],
            env=os.environ | job | {"RANK": rank, "LOCAL_RANK": rank},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        output, _ = ranks[0].communicate(timeout=120)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert len(re.findall("another rank has died.*Launch the job again", output)) == 2
