"""The time that pip takes to build a wheel from source: the last commit against an earlier one."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.arguments import Parser
from benchmarks.tables import median_ratio, print_header, print_row

_ROOT = Path(__file__).parents[1]


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _build(commit: str) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time. It uses this environment's build tools."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "source.tar")
        subprocess.run(["git", "archive", "--prefix=source/", "-o", archive, commit], cwd=_ROOT, check=True)
        pip = [
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "--no-cache-dir",
        ]
        start, cpu_start = time.perf_counter(), _cpu_seconds()
        subprocess.run([*pip, archive], cwd=folder, check=True)
        return time.perf_counter() - start, _cpu_seconds() - cpu_start


def main() -> None:
    parser = Parser(__doc__, model=None, rounds=3)
    parser.add_argument("--against", default="90534d4", metavar="COMMIT")
    args = parser.start()
    ours, theirs = zip(*[(_build("HEAD"), _build(args.against)) for _ in range(args.rounds)], strict=True)
    print_header("seconds", "HEAD", args.against, "ratio")
    for index, name in enumerate(("on the clock", "of CPU time")):
        new, old = ([times[index] for times in side] for side in (ours, theirs))
        print_row(name, f"{median(new):.0f}", f"{median(old):.0f}", f"{median_ratio(new, old):.2f}")


if __name__ == "__main__":
    main()
