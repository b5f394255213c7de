"""The host loop of `craft` and `train`: device calls, progress, checkpoints and signals."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from uapjax.backend import hosts, sharding, sizing
from uapjax.errors import Interrupted
from uapjax.run import inference
from uapjax.run.device_loop import run_steps
from uapjax.run.jobs import Job
from uapjax.run.progress import make_progress_bar
from uapjax.run.state import Callback, Run
from uapjax.store.checkpoints import Stored

log = logging.getLogger("uapjax")
_CALL_SECONDS = 1.0  # target duration of one device call


@hosts.propagate_errors()
def run_jobs(
    jobs: Sequence[Job],
    make_result: Callable[[Run], Stored],
    *,
    check_job: Callable[[Job], None] | None = None,
    wait: bool = False,
    **loop_options: Any,
) -> list[Any]:
    """Reuse, resume or run `jobs` in one vmapped program, and return their stored results.

    Args:
        jobs: they must share a model, a plan and their algorithm's pytree structure.
        make_result: converts a finished run to the arrays and the `meta` to store.
        check_job: called on the first job, unless all jobs already have a result.
        wait: wait for a directory that another process has locked, instead of raising.
        **loop_options: passed to `_run_loop`.
    """
    results: list[Stored | None] = [None] * len(jobs)
    with contextlib.ExitStack() as locks:
        for index, job in enumerate(jobs):
            if job.run_directory:
                results[index] = locks.enter_context(job.run_directory.load_result_or_lock(wait))
                if results[index] and not wait:
                    log.info("reusing the finished run in %s", job.run_directory.directory)
        if all(results):
            return results
        if check_job:
            check_job(jobs[0])
        # A finished job keeps its row under `vmap`, so that the others' rounding is unchanged.
        runs = [
            Run(job, bool(result), len(jobs)) for job, result in zip(jobs, results, strict=True)
        ]
        _run_loop(runs, **loop_options)
        for index, run in enumerate(runs):
            result = results[index] or make_result(run)
            if run.run_directory:
                run.run_directory.save_result(result)
            results[index] = result
    return results


def _run_loop(
    runs: Sequence[Run],
    checkpoint_seconds: float = 60,
    progress: bool = False,
    callback: Callback | None = None,
) -> None:
    """Advance `runs` until all have finished. The options are those of `craft`."""
    first_run = runs[0]
    plan = first_run.plan
    mesh = first_run.mesh
    model = first_run.job.classifier
    if not plan.trains:
        model = inference.replicate_classifier(model, plan.precision)
    model = sharding.put_on_mesh(model, mesh)
    block_length = sizing.get_block_length(model, plan, first_run.feed.chunk_length)
    save_time = time.monotonic()

    def call_device(active_runs: Sequence[Run], max_step_count: int) -> int:
        """Take up to `max_step_count` steps, and return the limit for the next call."""
        step_ranges = [run.get_step_range(max_step_count) for run in active_runs]
        chunks = [run.chunk for run in active_runs]
        hosts.synchronize()
        start_time = time.monotonic()
        results = run_steps(model, step_ranges, chunks, mesh, callback is not None, block_length)
        for run, step_range in zip(active_runs, step_ranges, strict=True):
            run.prefetch_chunk(step_range)
        jax.block_until_ready(results)
        step_count = max(int(step_range.stop - step_range.start) for step_range in step_ranges)
        steps_per_second = step_count / max(time.monotonic() - start_time, 1e-6)
        means = [
            run.record_steps(step_range, result, callback)
            for run, step_range, result in zip(active_runs, step_ranges, results, strict=True)
        ]
        for run in runs:
            if run.job.curve_writer:
                run.job.curve_writer.write_history(run.history.columns, run.history.stride)
        progress_bar.set_postfix(means[0], refresh=False)
        progress_bar.update(step_count * len(active_runs) // len(runs))
        return block_length * max(1, int(steps_per_second * _CALL_SECONDS / block_length))

    def finish_runs(active_runs: Sequence[Run]) -> None:
        nonlocal save_time
        max_step_count = block_length
        while not all(run.is_finished for run in active_runs):
            max_step_count = call_device(active_runs, max_step_count)
            is_save_due: int = time.monotonic() - save_time >= checkpoint_seconds
            # All hosts must make the same three decisions.
            max_step_count, is_save_due, signal_number = hosts.reduce_max(
                [max_step_count, is_save_due, max(signals, default=0)]
            )
            if is_save_due or signal_number:
                for run in runs:
                    run.save_checkpoint()
                save_time = time.monotonic()
            if signal_number:
                message = f"stopped and saved at step {first_run.step}; the same command resumes"
                raise Interrupted(signal_number, message)

    label = type(first_run.algorithm).__name__
    with (
        make_progress_bar(plan.steps, label, progress, "step", first_run.step) as progress_bar,
        _defer_signals(is_enabled=any(run.run_directory for run in runs)) as signals,
    ):
        # A callback receives the steps in order, which vmapped restarts would violate.
        if callback is None and sizing.should_vmap_restarts(model, plan, len(runs) / mesh.size):
            groups = [list(map(run.fork_restart, range(plan.restarts))) for run in runs]
            finish_runs([restart for group in groups for restart in group])
            for run in runs:
                run.merge_restarts(groups.pop(0))  # `pop` frees the restarts' device memory
        finish_runs(runs)


@contextlib.contextmanager
def _defer_signals(is_enabled: bool) -> Iterator[list[int]]:
    """Yield a list that collects SIGTERM and SIGINT. A second SIGINT raises immediately."""
    received: list[int] = []

    def handle_signal(signal_number: int, frame: Any) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    is_enabled &= threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGTERM, signal.SIGINT) if is_enabled else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:  # it arrived after the loop's last check
        signal.raise_signal(received[0])
