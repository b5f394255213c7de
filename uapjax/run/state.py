"""The state of one run on the host: its step, history and batches, and its checkpoints."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from uapjax.attacks import steps
from uapjax.attacks.base import Batch, count_batches
from uapjax.backend import hosts, sharding
from uapjax.errors import InputError
from uapjax.pytree import with_traced_budgets
from uapjax.run.device_loop import LoopState, StepRange
from uapjax.run.evaluation import compute_fooling_rates
from uapjax.run.feed import Feed
from uapjax.run.jobs import Job
from uapjax.store import digests, history
from uapjax.store.checkpoints import RunDirectory
from uapjax.store.perturbation import Perturbation

log = logging.getLogger("uapjax")
Callback = Callable[..., Any]  # (step, info), and a job's `callback_keywords`


class DivergenceError(InputError):
    """A run's perturbation is not finite."""


def broadcast_delta(delta: Any) -> np.ndarray:
    """Return the primary host's `delta` as float32. Raise an error if it is not finite."""
    delta = np.array(hosts.run_on_primary(lambda: np.asarray(delta, np.float32)))
    if not np.isfinite(delta).all():
        raise DivergenceError(
            "the perturbation became NaN; check the model's gradients and the loss"
        )
    return delta


def _hash_structure(state: Any) -> str:
    """Return the digest of the paths, shapes and dtypes of the leaves of `state`."""
    leaves = jax.tree.leaves_with_path(state)
    return digests.hash_json(
        [(jax.tree_util.keystr(path), leaf.shape, str(leaf.dtype)) for path, leaf in leaves]
    )


class Run:
    """A job in progress. It resumes from the job's latest checkpoint, if there is one.

    With `is_reused`, the job already has a result: the run takes no step and saves nothing, but
    keeps its row under `vmap`. `run_count` runs share the device.
    """

    def __init__(self, job: Job, is_reused: bool = False, run_count: int = 1) -> None:
        self.job = job
        self.plan = job.plan
        self.algorithm = with_traced_budgets(job.algorithm)
        self.seed = np.uint32(job.seed)
        self.mesh = sharding.make_mesh(
            jax.devices() if job.plan.sharded else jax.local_devices()[:1]
        )
        self.run_directory = None if is_reused else job.run_directory
        self.is_done = is_reused  # whether the run ended before `stop_step`
        self.step = 0
        self.history = history.History()
        self.gradient_count: int | None = None  # None unless the steps report "gradients"
        self.scores: list[float] = []  # returned by the algorithm's `validate`
        state = steps.init_state(
            self.algorithm, jax.random.key(self.seed), job.classifier, job.initial_delta
        )
        if self.run_directory:
            state = self._restore_checkpoint(self.run_directory, state)
        self.state = sharding.put_on_mesh(state, self.mesh)
        self.feed = Feed(job, self.mesh, run_count)
        self._reset_chunks(self.plan.steps)

    @property
    def is_finished(self) -> bool:
        return self.is_done or self.step >= self.stop_step

    def get_local_state(self) -> Any:
        """Return the replica of the algorithm's state that is on this host's first device."""
        return jax.tree.map(lambda leaf: leaf.addressable_data(0), self.state)

    def _reset_chunks(self, stop_step: int) -> None:
        """Iterate lazily over the chunks up to `stop_step`. A finished run still gets one chunk."""
        self.stop_step = stop_step
        self._chunks = self.feed.iterate_chunks(min(self.step, stop_step - 1), stop_step)
        self._chunk_steps = range(0)
        self._next_chunk: tuple[range, Batch] | None = None

    def get_step_range(self, max_step_count: int) -> StepRange:
        """Return the steps of the next device call, and set `chunk` to their batches.

        The range ends no later than the chunk, the run or the next validation.
        """
        if not self._chunk_steps or (self.step not in self._chunk_steps and not self.is_finished):
            self._chunk_steps, self.chunk = self._next_chunk or next(self._chunks)
            self._next_chunk = None
        remaining_count = min(self._chunk_steps.stop, self.stop_step) - self.step
        step_count = 0 if self.is_finished else min(max_step_count, remaining_count)
        interval = self.plan.validate_every
        if interval:
            step_count = min(step_count, interval - self.step % interval)
        start = self.step - self._chunk_steps.start
        bounds = np.array([self._chunk_steps.start, start, start + step_count], np.int32)
        return StepRange(self.algorithm, self.seed, self.state, *bounds)

    def prefetch_chunk(self, step_range: StepRange) -> None:
        """If `step_range` exhausts the current chunk, load the next while the device is busy."""
        if step_range.stop == len(self._chunk_steps) and not (self._next_chunk or self.is_finished):
            self._next_chunk = next(self._chunks, None)

    def record_steps(
        self, step_range: StepRange, result: LoopState, callback: Callback | None
    ) -> dict[str, float]:
        """Apply the `result` of a device call, and return the mean of each of its scalars."""
        first_step = self.step
        stop = int(result.batch_index)
        self.state = result.state
        self.step += stop - int(step_range.start)
        self.is_done |= bool(stop < step_range.stop)
        if self.step == first_step:
            return {}
        infos = {
            name: np.asarray(rows)[step_range.start : stop] for name, rows in result.infos.items()
        }
        scalars = {name: rows for name, rows in infos.items() if rows.ndim == 1}
        self.history.extend(first_step, scalars)
        if "gradients" in scalars:
            gradient_count = int(scalars.pop("gradients").sum(dtype=np.float64))
            self.gradient_count = (self.gradient_count or 0) + gradient_count
        if callback:
            for row, step in enumerate(range(first_step, self.step)):
                callback(
                    step,
                    {name: rows[row] for name, rows in infos.items()},
                    **self.job.callback_keywords,
                )
        if self.plan.validate_every and self.step % self.plan.validate_every == 0:
            state, score = self.job.algorithm.validate(self.get_local_state(), self._compute_rate)
            self.state = sharding.put_on_mesh(state, self.mesh)
            self.scores.append(float(score))
        return {name: float(rows.mean()) for name, rows in scalars.items()}

    def _compute_rate(self, delta: Any, clip: bool) -> float:
        """Return the fooling rate of `delta` on all the fit images."""
        job = self.job
        perturbation = Perturbation(broadcast_delta(delta), job.algorithm.ball)
        return compute_fooling_rates(job.classifier, job.reader, [perturbation], clip=clip)[0]

    def fork_restart(self, index: int) -> Self:
        """Return restart `index` of the plan as a separate run, which is never saved."""
        restart = copy.copy(self)
        restart.is_done = self.is_finished or self.step > 0
        restart.step = index * self.plan.restart_steps
        restart.history = history.History()
        state = steps.start_restart(
            self.algorithm, jax.random.key(self.seed), self.job.classifier, np.int32(restart.step)
        )
        restart.state = sharding.put_on_mesh(state, self.mesh)
        restart._reset_chunks(restart.step + self.plan.restart_steps)
        return restart

    def merge_restarts(self, restarts: Sequence["Run"]) -> None:
        """Continue as if this run had taken the steps of its finished `restarts` itself."""
        if self.is_finished or self.step > 0:
            return
        states = jax.tree.map(
            lambda *leaves: jnp.stack(leaves), *map(Run.get_local_state, restarts)
        )
        state = steps.merge_restarts(self.algorithm, states, self.job.classifier)
        self.state = sharding.put_on_mesh(state, self.mesh)
        for restart in restarts:
            self.history.extend(self.step, restart.history.columns)
            self.step = restart.stop_step
            if restart.gradient_count is not None:
                self.gradient_count = (self.gradient_count or 0) + restart.gradient_count
        self._reset_chunks(self.plan.steps)

    def save_checkpoint(self) -> None:
        """Save the state and the history, if the run has a directory."""
        if self.run_directory:
            leaves = map(digests.convert_to_numpy, jax.tree.leaves(self.get_local_state()))
            arrays = {f"state{index}": leaf for index, leaf in enumerate(leaves)}
            meta = {
                "step": self.step,
                "gradients": self.gradient_count,
                "scores": self.scores,
                "batch_size": self.plan.batch_size,
                "history_stride": self.history.stride,
                "state_structure": _hash_structure(self.state),
            }
            self.run_directory.save_checkpoint(
                arrays | history.to_arrays(self.history.columns), meta
            )

    def _restore_checkpoint(self, run_directory: RunDirectory, initial_state: Any) -> Any:
        """Load the latest checkpoint and return its state, or `initial_state` if there is none."""
        checkpoint = run_directory.load_checkpoint()
        if checkpoint is None:
            return initial_state
        arrays, meta = checkpoint
        # Leaves are stored by index, and a refactoring can reorder them without changing the id.
        if meta["state_structure"] != _hash_structure(initial_state):
            raise run_directory.make_version_error()
        log.info("resuming %s from step %d", run_directory.directory, meta["step"])
        self.gradient_count = meta["gradients"]
        self.scores = meta["scores"]
        self.history = history.History(history.from_arrays(arrays), meta["history_stride"])
        # The plan's batch size may differ on another kind of device.
        image_count = len(self.job.reader)
        epoch, batch_index = divmod(meta["step"], count_batches(image_count, meta["batch_size"]))
        batch_index = batch_index * meta["batch_size"] // self.plan.batch_size
        self.step = epoch * count_batches(image_count, self.plan.batch_size) + batch_index
        leaves, treedef = jax.tree.flatten(initial_state)
        for index, leaf in enumerate(leaves):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            array: Any = arrays[f"state{index}"]
            leaves[index] = jax.random.wrap_key_data(array) if is_key else array.view(leaf.dtype)
        return jax.tree.unflatten(treedef, leaves)
