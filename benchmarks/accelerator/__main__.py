"""Runs the accelerator's tests and then its workloads, within a time limit.

Each result is printed and added to a file as it comes. Every piece runs in a process of its own,
so that a crash or a hang costs that piece alone. This one never opens the accelerator.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from bellmax.hardware.cores import count_cores
from benchmarks.accelerator.workloads import HEADER, WORKLOADS

ROOT = Path(__file__).parents[2]
DESCRIBE = (
    "import jax; from bellmax.hardware import device; "
    "print(device.describe(device.current()), 'with jax', jax.__version__)"
)
TESTS_SHARE = 0.5  # Of the time.
SHORTEST_SECONDS = 15  # No workload ends in less.
RESULT = "result: "  # How the tests begin each line that is meant for the report.


class Report:
    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", buffering=1, encoding="utf-8")
        self.log = path.with_suffix(".log").open("w", buffering=1, encoding="utf-8")

    def say(self, text):
        print(text, flush=True)
        print(text, file=self._file)


def run(arguments, report, *, seconds, on_line):
    """Runs Python. Gives its exit status, or None if it was out of time."""
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )

    def end_all():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, end_all)
    started = time.monotonic()
    timer.start()
    try:
        for line in process.stdout:
            report.log.write(line)
            on_line(line.rstrip())
        status = process.wait()
    finally:
        timer.cancel()
        end_all()
    return None if status and time.monotonic() - started >= seconds else status


def run_tests(report, seconds, workers):
    """Gives whether all have passed."""
    running = set()

    def note(line):
        if RESULT in line:
            outcome, name, *detail = line.partition(RESULT)[2].split("\t")
            if outcome == "started":
                running.add(name)
            else:
                running.discard(name)
                report.say(f"- {outcome}: `{name}` {' '.join(detail)}")

    arguments = ["-m", "pytest", "-q", "--accelerator", f"-n{workers}", "--tb=short"]
    status = run(arguments, report, seconds=seconds, on_line=note)
    for name in sorted(running):
        report.say(f"- CUT OFF: `{name}`")
    endings = {0: "No test failed.", None: "The tests ran out of time."}
    report.say(f"\n{endings.get(status, f'The tests FAILED. See {report.log.name}.')}\n")
    return status == 0


def run_workload(report, name, seconds):
    """Gives whether it has not failed."""
    lines = [""]
    arguments = ["-m", "benchmarks.accelerator.workloads", name]
    status = None
    if seconds >= SHORTEST_SECONDS:
        status = run(arguments, report, seconds=seconds, on_line=lines.append)
    if status == 0:
        report.say(next(line for line in reversed(lines) if line.startswith("|")))
    else:
        problem = "out of time" if status is None else f"FAILED: {lines[-1][:200]}"
        report.say(f"| {WORKLOADS[name].title} | {problem} | | | |")
    return not status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/accelerator.md"))
    parser.add_argument("--minutes", type=float, default=8.75, help="the time limit")
    parts = ["tests", *WORKLOADS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    report, deadline = Report(options.out), time.monotonic() + 60 * options.minutes

    said = []
    if run(["-c", DESCRIBE], report, seconds=60, on_line=said.append) != 0:
        sys.exit("\n".join(["JAX did not start.", *said[-5:]]))
    notices = [line for line in said[:-1] if "JAX" in line]
    report.say(
        "\n\n".join([f"# Bellmax on {said[-1]}, beside {count_cores()} cores", *notices, ""])
    )
    passed, workloads = [], [name for name in options.only if name != "tests"]
    if "tests" in options.only:
        # Only one process can open a TPU.
        workers = 0 if said[-1].startswith("tpu") else min(6, count_cores())
        seconds = (deadline - time.monotonic()) * (TESTS_SHARE if workloads else 1)
        passed.append(run_tests(report, seconds, workers))
    if workloads:
        report.say(HEADER)
    for name in workloads:
        seconds = min(deadline - time.monotonic(), 20 * options.minutes)  # A third, at most.
        passed.append(run_workload(report, name, seconds))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
