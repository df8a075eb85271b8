"""Run the CUDA tests, two NCCL ranks and the main benchmarks, and print the results as Markdown.

The Markdown goes to standard output and the progress to standard error. Each step has a time limit, and the limits add
up to less than 8 minutes. A step that fails does not stop the later ones, but the exit status is then 1.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parent.parent
PYTEST = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--color=no", "--disable-warnings"]


class Step(NamedTuple):
    title: str
    arguments: list[str]  # for the Python interpreter
    limit: float  # in seconds


class Outcome(NamedTuple):
    status: str  # "passed", "FAILED" or "TIMED OUT"
    seconds: float
    lines: list[str]  # of standard output


def plan(on_cpu: bool) -> dict[str, Step]:
    """The steps by name. On the CPU, the pretend device stands in for CUDA and gloo for NCCL."""
    tests = [*PYTEST, "tests", "-m", "cuda", "-k", "not nccl", "--continue-on-collection-errors"]
    ranks = [*PYTEST, "tests/utils/test_metric_ddp.py", "-k", "every_rank and 2" if on_cpu else "nccl"]
    benchmarks = ["-m", "benchmarks", "small_parts", "detection", "--quick", "--device", "cpu" if on_cpu else "cuda"]
    return {
        "tests": Step("Tests on the pretend CUDA device" if on_cpu else "CUDA tests", tests, 220),
        "ranks": Step("Two gloo ranks" if on_cpu else "Two NCCL ranks", ranks, 70),
        "benchmarks": Step("Benchmarks", benchmarks, 170),
    }


def count_gpus() -> int:
    """The number of CUDA devices. Exits if there is none."""
    if not find_spec("torch"):
        sys.exit(f"gpu-check needs torch, which {sys.executable} does not have. `make test` installs it in .venv.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a CUDA device, and torch {torch.__version__} finds none.")
    return torch.cuda.device_count()


def environment(on_cpu: bool) -> dict[str, str]:
    """The variables for a step. Without `CI`, the tests skip what needs a missing data folder."""
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    variables.pop("CI", None)
    if on_cpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def stop(process: subprocess.Popen) -> None:
    """Ends a step together with the processes that it has started, such as its ranks."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(step: Step, variables: dict[str, str]) -> Outcome:
    """Runs a step until it ends or reaches its limit, and shows its output as progress."""
    print(f"\n{step.title} (at most {step.limit:g} s)", file=sys.stderr)
    start = time.monotonic()
    lines = []
    command = [sys.executable, *step.arguments]
    options = {"cwd": REPOSITORY, "env": variables, "text": True, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        timer = threading.Timer(step.limit, stop, [process])
        timer.start()
        try:
            for line in process.stdout:
                sys.stderr.write(line)
                lines.append(line.rstrip())
            process.wait()
        finally:
            timer.cancel()
            stop(process)
    seconds = time.monotonic() - start
    if process.returncode == 0:
        return Outcome("passed", seconds, lines)
    return Outcome("TIMED OUT" if seconds >= step.limit else "FAILED", seconds, lines)


def summary_row(step: Step, outcome: Outcome) -> str:
    """A row of the table of steps. The last line that pytest prints holds its counts."""
    has_counts = "pytest" in step.arguments and outcome.status != "TIMED OUT" and outcome.lines
    counts = outcome.lines[-1].partition(" in ")[0] if has_counts else ""
    return f"| {step.title} | {outcome.status} | {outcome.seconds:.0f} s | {counts} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try this script without a GPU")
    parser.add_argument("--only", choices=list(plan(on_cpu=False)), action="append", help="run only this step")
    options = parser.parse_args()
    has_two_devices = options.cpu or count_gpus() >= 2

    rows = []
    outcomes = {}
    for name, step in plan(options.cpu).items():
        if options.only and name not in options.only:
            continue
        if name == "ranks" and not has_two_devices:
            rows.append(f"| {step.title} | not run | | there is only one GPU |")
            continue
        outcomes[name] = run(step, environment(options.cpu))
        rows.append(summary_row(step, outcomes[name]))

    print("\n| Check | Result | Time | Details |\n|---|---|--:|---|", *rows, sep="\n")
    if "benchmarks" in outcomes:
        print("", *outcomes["benchmarks"].lines, sep="\n")
    return int(any(outcome.status != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
