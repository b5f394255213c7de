"""Validate a sweep's configuration, and expand it into cells.

An axis is a key with a list of values. Each attack has one cell for every combination of the
values on its axes.
"""

import functools
import itertools
import math
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from uapjax.core.transforms import Transform, parse
from uapjax.data.text import read_text
from uapjax.errors import InputError, check_choice, check_seed
from uapjax.research.attack_factory import AttackFactory, load_reference, make_threat
from uapjax.research.sweeps.cells import Cell
from uapjax.research.values import convert_value
from uapjax.store import storage

MAX_BYTES = 2**20
MAX_CELLS = 100_000
# The sweep's own keys that can be axes, at the top level or in an attack's table.
_AXIS_TYPES = {
    "model": str,
    "num_images": int,
    "seed": int,
    "norm": Literal["linf", "l2", "l1"],
    "eps": float,
    "patch": int,
}
# The top-level keys that have one value for all cells.
_CONSTANT_TYPES = {
    **dict.fromkeys(("data", "split", "labels", "data_dir"), str),
    **dict.fromkeys(("held_out", "held_out_split", "held_out_labels", "held_out_through"), str),
    "held_out_images": int,
    "check": bool,
}
_SIZE_KEYS = {"eps", "patch"}

type Table = dict[str, Any]


def read_sweep(path: storage.Location) -> list[Cell]:
    """Return the cells of the TOML file at `path`."""
    path = Path(path)
    text = read_text(path, MAX_BYTES)
    try:
        return expand_grid(tomllib.loads(text), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}; "
            'put fractions and names in quotes ("10/255"), and paths with \\ in single quotes'
        ) from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def expand_grid(config: Mapping[str, Any], root: Path | None = None) -> list[Cell]:
    """Return the cells of `config`, sorted by model so that each model is loaded once.

    Every invalid setting raises `InputError` here, before any work begins. Relative paths are
    searched in `root` first.
    """
    top_table = _normalize_keys(config)
    if not 1 <= _convert_option("format", top_table.get("format", 1), int) <= storage.FORMAT:
        raise InputError(
            f"format={top_table['format']!r} is not one that this version of uapjax reads"
        )
    attacks = list(_load_attacks(top_table, root))
    _check_top_keys(top_table, [factory for factory, _ in attacks])
    constants = _read_constants(top_table, root)
    grids = [(factory, _build_axes(factory, top_table, table)) for factory, table in attacks]
    cell_count = sum(math.prod(map(len, axes.values())) for _, axes in grids)
    if cell_count > MAX_CELLS:
        raise InputError(f"the sweep has {cell_count:,} cells; the limit is {MAX_CELLS:,}")

    unique_cells = {}
    for factory, axes in grids:
        for values in itertools.product(*axes.values()):
            cell = _make_cell(factory, dict(zip(axes, values, strict=True)), constants)
            # Two functions or classes may have the same name.
            code_ids = map(id, filter(callable, (factory.attack_class, *values)))
            unique_cells[cell.name, *code_ids] = cell
    return sorted(unique_cells.values(), key=lambda cell: cell.model)


def _load_attacks(top_table: Table, root: Path | None) -> Iterator[tuple[AttackFactory, Table]]:
    """Yield each attack's factory, with the rest of its [[attack]] table."""
    # Cached, so that a user's file is executed once.
    load_factory = functools.cache(functools.partial(AttackFactory, root=root))
    for entry in _get_axis_values("attack", top_table.get("attack", "noise")):
        table = _normalize_keys(entry) if isinstance(entry, Mapping) else {"name": entry}
        for attack in _get_axis_values("attack", table.pop("name", "noise")):
            yield (
                load_factory(attack) if isinstance(attack, str) else AttackFactory(attack, root),
                table,
            )


def _check_top_keys(top_table: Table, factories: Sequence[AttackFactory]) -> None:
    """Raise `InputError` for an unknown key at the top level, or for a missing data set."""
    valid_keys = ["format", "attack", "transfer_to", *_CONSTANT_TYPES, *_AXIS_TYPES]
    valid_keys += [key for factory in factories for key in factory.fields]
    for key in top_table:
        if not any(factory.find_key(key) for factory in factories):
            check_choice("key", key, valid_keys)
    if any(factory.attack_class.uses_images for factory in factories):
        _require_keys(top_table, "data")
    _require_keys(top_table, "held_out")


def _read_constants(top_table: Table, root: Path | None) -> Table:
    """Return the fields of `Cell` that the top level sets for all cells."""
    constants = {
        key: _convert_option(key, top_table[key], value_type)
        for key, value_type in _CONSTANT_TYPES.items()
        if key in top_table
    }
    through = constants.pop("held_out_through", None)
    if through and through.lower() == "none":
        constants["through"] = None
    elif through:
        constants["through"] = parse(through, functools.partial(load_reference, root=root))
    if top_table.get("transfer_to"):
        constants["transfer_to"] = tuple(
            _convert_option("transfer_to", model, str)
            for model in _get_axis_values("transfer_to", top_table["transfer_to"])
        )
    return constants | {"root": root}


def _build_axes(
    factory: AttackFactory, top_table: Table, attack_table: Table
) -> dict[str, list[Any]]:
    """Return one attack's axes, with converted values.

    The attack's table takes precedence over its instance, and its instance over the top level,
    except in `gradients`.
    """
    table: Table = {}
    if factory.instance and _SIZE_KEYS.isdisjoint(top_table | attack_table):
        table |= factory.instance.ball.get_sweep_settings()
    table |= {
        factory.get_key(key): value for key, value in top_table.items() if factory.find_key(key)
    }
    # An `eps` or a `patch` in the attack's table replaces both at the top level.
    replaced_keys = _SIZE_KEYS if _SIZE_KEYS & attack_table.keys() else set()
    table |= {key: top_table[key] for key in _AXIS_TYPES if key in top_table.keys() - replaced_keys}
    table |= {key: [value] for key, value in factory.instance_overrides.items()}
    table |= {key: top_table[key] for key in top_table.keys() & {"gradients"}}
    table |= {
        key if key in _AXIS_TYPES else factory.get_key(key): value
        for key, value in attack_table.items()
    }
    if table.keys() >= _SIZE_KEYS:
        raise InputError(
            "an attack takes 'eps' or 'patch'; for both, give each an [[attack]] table"
        )
    _require_keys(table, "model", "patch" if "patch" in table else "eps")
    return {key: _convert_axis(factory, key, value) for key, value in table.items()}


def _convert_axis(factory: AttackFactory, key: str, value: Any) -> list[Any]:
    values = _get_axis_values(key, value)
    if key in _AXIS_TYPES:
        return [_convert_option(key, item, _AXIS_TYPES[key]) for item in values]
    if factory.is_sequence_field(key) and not isinstance(values[0], list | tuple):
        values = [value]  # for a field that is a tuple, only a list of lists is an axis
    return [factory.convert_override(key, item) for item in values]


def _make_cell(factory: AttackFactory, values: Table, constants: Table) -> Cell:
    """Return the cell that has one value from each axis."""
    overrides = {key: value for key, value in values.items() if key not in _AXIS_TYPES}
    threat = make_threat(**{key: values[key] for key in ("norm", *_SIZE_KEYS) if key in values})
    attack = factory.build(threat, overrides)
    fields: Table = {key: values[key] for key in ("model", "num_images", "seed") if key in values}
    if isinstance(getattr(attack, "through", None), Transform):
        fields["through"] = attack.through  # type: ignore[attr-defined]
    fields |= constants
    if not attack.uses_images:
        fields |= {"data": None, "split": None, "num_images": None}
    check_seed(fields.get("seed", 0))
    return Cell(
        attack_name=factory.name, threat=threat, overrides=overrides, attack=attack, **fields
    )


def _normalize_keys(table: Mapping[str, Any]) -> Table:
    """Return `table` with lowercase keys, and underscores for hyphens."""
    normalized: Table = {}
    for spelling, value in table.items():
        key = str(spelling).strip().lower().replace("-", "_")
        if key in normalized:
            raise InputError(f"the key {key!r} is given twice")
        normalized[key] = value
    return normalized


def _require_keys(table: Table, *keys: str) -> None:
    for key in keys:
        if key not in table:
            raise InputError(f"the key {key!r} is missing")


def _get_axis_values(key: str, value: Any) -> list[Any]:
    """Return `value` as a list. A named tuple, such as an optax optimizer, is one value."""
    if not isinstance(value, list | tuple | range) or hasattr(value, "_fields"):
        return [value]
    if not value:
        raise InputError(f"{key} is an empty list")
    return list(value)


def _convert_option(key: str, value: Any, value_type: Any) -> Any:
    """Convert the value of one of the sweep's own keys. A path counts as a string."""
    return convert_value(
        key, os.fspath(value) if isinstance(value, os.PathLike) else value, [value_type]
    )
