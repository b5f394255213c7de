"""Read a sweep's stored scores, and group those that differ only in their seed."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from uapjax.core import metrics
from uapjax.errors import InputError
from uapjax.store import storage
from uapjax.store.perturbation import FILE_NAME

Setting = dict[str, Any]  # column name -> value

log = logging.getLogger("uapjax")
RESULT_FILE_NAME = "result.json"
REQUIRED_COLUMNS = ("model", "attack", "norm", "eps")
_HELD_OUT_COLUMNS = ("held_out", "held_out_split", "test_images")
_NORMALIZATION_COLUMN = "assumed_normalization"  # of the model that is scored
# Each column that contains a digest, and the columns that name the hashed model or data.
_DIGEST_COLUMNS = {
    "weights": ("model",),
    "data_version": ("data", "split", "num_images"),
    "test_weights": ("evaluated_on",),
    "test_version": (*_HELD_OUT_COLUMNS, "evaluated_on"),
    "labels": (*_HELD_OUT_COLUMNS, "evaluated_on", "test_version"),
}


class Score(NamedTuple):
    """The evaluation of one cell's perturbation on one model."""

    setting: Setting
    seed: int
    measurements: dict[str, Any]
    directory: storage.Directory


class Group(NamedTuple):
    """The scores of one setting, one for each seed. A group is a row of the report."""

    setting: Setting
    scores: list[Score]

    def summarize(self, name: str) -> metrics.SummaryStatistics | None:
        """Return the statistics of the measurement `name`, or None if no score has it."""
        values = [score.measurements.get(name) for score in self.scores]
        present_values = [value for value in values if value is not None]
        return metrics.compute_statistics(present_values) if present_values else None


def count_combinations(settings: Sequence[Setting], *columns: str) -> int:
    """Count the distinct combinations of values that `columns` have in `settings`."""
    return len({tuple(map(setting.get, columns)) for setting in settings})


def varies_within(
    settings: Sequence[Setting], column: str, fixed_columns: Sequence[str] = ()
) -> bool:
    """Return whether `column` differs between two `settings` that agree on `fixed_columns`."""
    fixed_count = count_combinations(settings, *fixed_columns)
    return count_combinations(settings, *fixed_columns, column) > fixed_count


def _read_record(directory: storage.Directory) -> dict[str, Any] | None:
    """Return the contents of a cell's result file, or None if `directory` is not a cell."""
    file_names = directory.list_names()
    if RESULT_FILE_NAME not in file_names:
        return None
    try:
        record = storage.from_json(
            directory.read(RESULT_FILE_NAME) or b"", f"{directory}/{RESULT_FILE_NAME}"
        )
    except storage.CorruptFileError:
        if FILE_NAME in file_names:
            raise
        return None  # the file belongs to another program
    if "origin" not in record and FILE_NAME in file_names:
        # Format 1 has the digests and the gradient count only in the perturbation file.
        _, meta = storage.decode_npz(directory.read(FILE_NAME) or b"", f"{directory}/{FILE_NAME}")
        data_digest = None if "num_images" in record["cell"] else meta.get("data_digest")
        origin = {"weights": meta.get("weights_digest"), "data": data_digest}
        record |= {"origin": origin, "gradients": meta.get("gradients")}
    return record if {"cell", "scores"} <= set(record) else None


def _build_score(
    directory: storage.Directory, record: dict[str, Any], entry: dict[str, Any]
) -> Score:
    """Convert `entry`, an element of `record["scores"]`, to a `Score`."""
    setting = record["cell"] | {
        "evaluated_on": entry["evaluated_on"],
        "held_out": entry["held_out"],
        "held_out_split": entry["held_out_split"],
        "test_images": entry["n"],
    }
    if entry.get("through") != setting.get("through"):
        setting["scored_through"] = entry.get("through") or "none"
    if entry.get("assumed_normalization"):
        setting[_NORMALIZATION_COLUMN] = entry["assumed_normalization"]
    craft_origin = record.get("origin", {})
    test_origin = entry.get("origin", {})
    digests = {
        "weights": craft_origin.get("weights"),
        "data_version": craft_origin.get("data"),
        "test_weights": test_origin.get("weights"),
        "test_version": test_origin.get("data"),
        "labels": entry.get("labels_digest"),
        "code": craft_origin.get("code"),
    }
    setting |= {name: digest and digest[:8] for name, digest in digests.items()}
    measurements = entry | {"gradients": record.get("gradients")}
    if entry.get("patch"):  # the stored norms of a patch's pixels do not measure a change
        measurements |= {"linf": None, "l2": None}
    return Score(setting, setting.pop("seed"), measurements, directory)


def _read_scores(sweep_directory: storage.Directory) -> Iterator[Score]:
    for name in sweep_directory.list_names():
        record = _read_record(sweep_directory / name)
        if record:
            for entry in record["scores"]:
                yield _build_score(sweep_directory / name, record, entry)


def _select_columns(settings: list[Setting]) -> list[str]:
    """Return the columns that are needed to distinguish `settings`.

    A digest is needed if it has several values for one name of a model or data set.
    """
    names = dict.fromkeys([*REQUIRED_COLUMNS, *(name for setting in settings for name in setting)])
    columns = [
        name
        for name in names
        if name not in (*_DIGEST_COLUMNS, "code", "evaluated_on")
        and (
            name in (*REQUIRED_COLUMNS, _NORMALIZATION_COLUMN)
            or "through" in name
            or varies_within(settings, name)
        )
    ]
    has_transfer = any(setting["evaluated_on"] != setting["model"] for setting in settings)
    if has_transfer:
        columns.append("evaluated_on")
    for name, naming_columns in _DIGEST_COLUMNS.items():
        if name == "test_weights" and not has_transfer:  # it would repeat the column `weights`
            naming_columns = (*naming_columns, "weights")
        if varies_within(settings, name, naming_columns):
            columns.append(name)
    # Any setting but `eps` can change the traced program of an attack, and so its digest.
    if varies_within(settings, "code", [name for name in columns if name != "eps"]):
        columns.append("code")
    return columns


def _get_sort_key(values: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Sort None before numbers, and numbers before strings."""
    return [(value is not None, isinstance(value, str), value) for value in values]


def read_groups(directory: storage.Location) -> list[Group]:
    """Return the scores of the sweep in `directory`, grouped and sorted by setting."""
    scores = list(_read_scores(storage.Directory(directory)))
    if not scores:
        raise InputError(f"directory {directory} contains no results of a sweep")
    overlap_count = sum(bool(score.measurements["overlap"]) for score in scores)
    if overlap_count:
        log.warning("%d of these scores are on images that overlap the fit images", overlap_count)
    columns = _select_columns([score.setting for score in scores])
    groups: dict[tuple[Any, ...], list[Score]] = defaultdict(list)
    run_counts: Counter[Any] = Counter()
    for score in scores:
        # Two runs with one setting and seed differ in something that no column records. The
        # column `run` numbers them, so that they are not averaged.
        values = tuple(map(score.setting.get, columns))
        run_counts[values, score.seed] += 1
        groups[*values, run_counts[values, score.seed]].append(score)
    if max(run_counts.values()) > 1:
        columns.append("run")
    return [
        Group(dict(zip(columns, values, strict=False)), groups[values])
        for values in sorted(groups, key=_get_sort_key)
    ]
