"""Run scripts as subprocesses, a limited number at a time."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_GPU_MEMORY_FRACTION = 0.75  # JAX's default for one process


def get_default_job_count() -> int:
    """Return 2 on a CPU, where a small network uses little more than one core; otherwise 1."""
    # A subprocess queries the backend, because the process that initialises JAX holds the device.
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    backend = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return min(2, os.cpu_count() or 1) if backend == "cpu" else 1


def _build_environment(job_count: int) -> dict[str, str]:
    """Divide the GPU memory between the jobs, unless the user has set a limit."""
    environment = dict(os.environ)
    if "XLA_CLIENT_MEM_FRACTION" not in environment:  # JAX rejects both variables together
        # Batch sizes follow this limit, so that the processes fit on one GPU together.
        memory_fraction = _GPU_MEMORY_FRACTION / job_count
        environment.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(memory_fraction))
    return environment


def run_scripts(scripts: Sequence[Path], flags: Sequence[str], job_count: int) -> int:
    """Run each script with `flags`, `job_count` at a time, and print its output with its name.

    After a failure, SIGINT or SIGTERM, no further script starts, and the running scripts get
    SIGTERM, on which they save a checkpoint.

    Returns:
        The exit status of the first failure, or 0.
    """
    processes: list[subprocess.Popen[str]] = []
    failure_statuses: list[int] = []

    def terminate_all(exit_status: int) -> None:
        failure_statuses.append(exit_status)
        for process in processes:
            process.terminate()

    def run_script(script: Path) -> None:
        if failure_statuses:
            return
        start_time = time.monotonic()
        with subprocess.Popen(
            [sys.executable, str(script), *flags],
            env=_build_environment(job_count),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            processes.append(process)
            for line in process.stdout or ():
                print(f"{script.stem}: {line}", end="", flush=True)
        if process.returncode != 0:
            terminate_all(process.returncode)
        else:
            print(f"{script.stem} took {time.monotonic() - start_time:,.0f} seconds", flush=True)

    def handle_signal(signal_number: int, frame: object) -> None:
        terminate_all(128 + signal_number)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with ThreadPoolExecutor(job_count) as pool:
            list(pool.map(run_script, scripts))  # reading the results re-raises any exception
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    return failure_statuses[0] if failure_statuses else 0
