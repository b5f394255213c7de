"""Craft and score a sweep's cells. Finished work is reused, and a failure affects only its cell."""

import inspect
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from uapjax.backend import sizing
from uapjax.errors import InputError
from uapjax.research.sweeps.cells import Cell, select_shard
from uapjax.research.sweeps.earlier_runs import EarlierRuns
from uapjax.research.sweeps.grid import expand_grid, read_sweep
from uapjax.research.sweeps.isolation import try_call
from uapjax.research.sweeps.scoring import get_fit_reader, score_cell
from uapjax.research.workspace import Workspace
from uapjax.run.crafting import craft_jobs, make_attack_job
from uapjax.run.curves import CurveWriter
from uapjax.run.jobs import Job
from uapjax.run.progress import make_progress_bar
from uapjax.store import digests, storage
from uapjax.store.checkpoints import RunMismatchError
from uapjax.store.perturbation import FILE_NAME, Perturbation

log = logging.getLogger("uapjax")


class SweepResult(NamedTuple):
    """The result of one cell.

    Attributes:
        cell: the cell's settings.
        scores: a dict for the cell's own model, then one for each of `transfer_to`.
        error: the error message if the cell failed, otherwise None.
        folder: the cell's directory, or None if the cell failed.
    """

    cell: Cell
    scores: list[dict[str, Any]]
    error: str | None = None
    folder: str | None = None


def sweep(
    config: storage.Location | Mapping[str, Any],
    out: storage.Location,
    *,
    shard: str = "0/1",
    **options: Any,
) -> list[SweepResult]:
    """Craft and score a perturbation for every combination of the settings in `config`.

    The same call again resumes the sweep. A cell that fails does not stop the others.

    Args:
        config: the path of a TOML file, or a dict with the same keys. In a dict, an attack may
            also be a subclass of `Attack` or an instance of one.
        out: the directory or bucket path that gets a subdirectory for each cell.
        shard: "I/N" runs only the I-th of N shards of the cells. I may count from 0 or from 1.
        **options: as for `craft`: `progress`, `checkpoint_seconds`, `tensorboard` and `callback`.
            A callback that has a parameter `cell` receives the cell that it is called for.

    Returns:
        One named tuple for each cell, with the fields `cell`, `scores`, `error` and `folder`.
        `scores` has a dict of `evaluate`'s results for the cell's own model, then one for each of
        `transfer_to`. `error` is None unless the cell failed.

    Raises:
        InputError: if `config` is invalid. No work has begun then.

    Example:
        >>> config = {"model": "lenet", "data": "digits", "held_out": "digits", "eps": [0.2, 0.3]}
        >>> results = sweep(config, "grid")  # doctest: +SKIP
        >>> rates = [result.scores[0]["fooling_rate"] for result in results]  # doctest: +SKIP
    """
    cells = expand_grid(config) if isinstance(config, Mapping) else read_sweep(config)
    return run_cells(select_shard(cells, shard), out, **options)


def run_cells(
    cells: Sequence[Cell], out: storage.Location, progress: bool = False, **options: Any
) -> list[SweepResult]:
    """Craft and score `cells`, and return their results in the same order."""
    if options.get("tensorboard") is not None:
        CurveWriter(options["tensorboard"])  # a missing library is one error, not one for each cell
    workspace = Workspace(all(cell.check for cell in cells), cells[0].root if cells else None)
    results: dict[int, SweepResult] = {}
    earlier_runs = EarlierRuns(storage.Directory(out))
    with make_progress_bar(len(cells), "sweep", progress, "cell") as progress_bar:
        for group in _group_cells(workspace, cells):
            for result in _run_group(workspace, group, out, options | {"progress": progress}):
                results[id(result.cell)] = result
                if result.folder:
                    earlier_runs.supersede_other_subsets(result.cell, result.folder)
            progress_bar.update(len(group))
    return [results[id(cell)] for cell in cells]


def _group_cells(workspace: Workspace, cells: Sequence[Cell]) -> Iterator[Sequence[Cell]]:
    """Yield groups of cells that differ only in seed and radius, each for one vmapped program."""
    compatible_cells = defaultdict(list)
    for cell in cells:
        config_digest = digests.hash_json(cell.get_config() | {"eps": None, "seed": None})
        compatible_cells[config_digest, jax.tree.structure(cell.attack)].append(cell)
    for group in compatible_cells.values():
        size = try_call(_get_max_group_size, workspace, group[0])
        # An error occurs again, and is reported, when the cell runs.
        yield from itertools.batched(group, 1 if isinstance(size, Exception) else size)


def _get_max_group_size(workspace: Workspace, cell: Cell) -> int:
    """Return how many cells like `cell` fit on the devices together."""
    job = _make_job(workspace, cell)
    max_image_count = sizing.get_max_batch_size(job.classifier) * jax.device_count()
    return max(1, max_image_count // job.plan.batch_size) if job.plan.vmappable else 1


def _run_group(
    workspace: Workspace, group: Sequence[Cell], out: storage.Location, options: dict[str, Any]
) -> Iterator[SweepResult]:
    """Craft and score a group. If crafting fails, retry each cell alone to isolate the failure."""
    runs = try_call(_craft_group, workspace, group, out, options)
    if not isinstance(runs, Exception):
        for cell, job, perturbation, directory in runs:
            scores = try_call(score_cell, workspace, cell, job, perturbation, directory)
            if isinstance(scores, Exception):
                yield _report_failure(cell, scores)
            else:
                yield SweepResult(cell, scores, folder=str(directory))
    elif len(group) == 1:
        yield _report_failure(group[0], runs)
    else:
        for cell in group:
            yield from _run_group(workspace, [cell], out, options)


def _craft_group(
    workspace: Workspace, group: Sequence[Cell], out: storage.Location, options: dict[str, Any]
) -> Iterator[tuple[Cell, Job, Perturbation, storage.Directory]]:
    jobs = [_make_job(workspace, cell) for cell in group]
    directories = [
        _assign_directory(job, storage.Directory(out) / cell.name)
        for cell, job in zip(group, jobs, strict=True)
    ]
    options = dict(options)
    curve_directory = options.pop("tensorboard", None)
    callback = options.get("callback")
    for cell, job, directory in zip(group, jobs, directories, strict=True):
        if curve_directory is not None:
            job.curve_writer = CurveWriter(Path(curve_directory, Path(str(directory)).name))
        if callback and "cell" in inspect.signature(callback).parameters:
            job.callback_keywords = {"cell": cell}
    return zip(group, jobs, craft_jobs(jobs, check=False, **options), directories, strict=True)


def _make_job(workspace: Workspace, cell: Cell) -> Job:
    reader = (
        get_fit_reader(workspace, cell).subset(cell.num_images, cell.seed) if cell.data else None
    )
    notes = {"model": cell.model, "data": cell.data}
    return make_attack_job(workspace.get_model(cell.model), reader, cell.attack, cell.seed, notes)


def _assign_directory(job: Job, directory: storage.Directory) -> storage.Directory:
    """Store `job` in `directory`, or in a sibling if `directory` contains a different run.

    That happens when the same names refer to other weights, images or code. Both runs are kept.
    """
    sibling = storage.Directory(f"{directory}-{digests.compute_run_id(job.identity)[:8]}")
    if not sibling.exists():
        try:
            job.set_output_directory(directory, FILE_NAME).load_result()
            return directory
        except RunMismatchError:
            log.info("%s contains a different run; using %s", directory, sibling)
    job.set_output_directory(sibling, FILE_NAME)
    return sibling


def _report_failure(cell: Cell, error: Exception) -> SweepResult:
    message = str(error) if isinstance(error, InputError | OSError) else repr(error)
    log.error("failed: %s: %s", cell, " ".join(message.split()))
    return SweepResult(cell, [], message)
