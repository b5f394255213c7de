"""One cell of a sweep: a perturbation to craft, and the models and images to score it on."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uapjax.attacks.base import Attack
from uapjax.core.threats import Threat
from uapjax.core.transforms import Transform
from uapjax.errors import InputError
from uapjax.store import digests


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    """One combination of a sweep's values. Fields not listed here are the sweep keys of that name.

    Attributes:
        attack: the attack that `attack_name`, `threat` and `overrides` describe.
        overrides: the attack's settings as the sweep gives them, by key.
        data: None for an attack that uses no images.
        through: the transform that is applied in scoring.
        root: the directory in which relative paths are searched first.
    """

    model: str
    attack_name: str
    threat: Threat
    overrides: Mapping[str, Any]
    attack: Attack = dataclasses.field(compare=False)
    data: str | None
    held_out: str
    through: Transform | None = dataclasses.field(default=None, compare=False)
    num_images: int | None = None
    seed: int = 0
    split: str | None = None
    labels: str | None = None
    held_out_split: str | None = None
    held_out_labels: str | None = None
    held_out_images: int | None = None
    data_dir: str | None = None
    transfer_to: tuple[str, ...] = ()
    check: bool = True
    root: Path | None = None

    def get_config(self) -> dict[str, Any]:
        """Return the settings that determine the perturbation, as JSON scalars."""
        config = {
            "model": self.model,
            "attack": self.attack_name,
            **self.threat.get_report_columns(),
            **{key: _serialize_override(value) for key, value in self.overrides.items()},
            "data": self.data,
            "split": self.split,
            "num_images": self.num_images,
            "seed": self.seed,
        }
        return {key: value for key, value in config.items() if value is not None}

    @property
    def name(self) -> str:
        """The name of the cell's directory: a readable prefix, and a digest of its settings."""
        config = self.get_config()
        model = Path(self.model).name[-40:]
        attack = self.attack_name.rpartition(":")[2][-40:]
        prefix = re.sub(
            r"[^A-Za-z0-9.]+", "-", f"{model} {attack} {config['eps']:.4g} s{self.seed}"
        )
        return f"{prefix.strip('.-')}-{digests.hash_json(config)[:10]}"

    def __str__(self) -> str:
        return " ".join(
            f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in self.get_config().items()
        )

    def __repr__(self) -> str:
        return f"Cell({self})"


def select_shard(cells: Sequence[Cell], shard: str) -> list[Cell]:
    """Return the cells of shard "I/N". N/N is the same as 0/N, so I may count from 0 or from 1."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)
    if match:
        shard_index, shard_count = map(int, match.groups())
        if shard_count > 0 and shard_index <= shard_count:
            return list(cells[shard_index % shard_count :: shard_count])
    raise InputError(f"shard must be I/N with I from 0 to N - 1, or from 1 to N; got {shard!r}")


def _serialize_override(value: Any) -> Any:
    """Return `value` as one JSON scalar, which a report can show in a column."""
    if isinstance(value, Transform):
        return str(value)
    if isinstance(value, tuple):
        return ", ".join(str(_serialize_override(item)) for item in value)
    description = digests.describe_settings(value)
    if isinstance(description, dict | list):
        return (
            repr(value) if dataclasses.is_dataclass(value) else digests.hash_json(description)[:6]
        )
    if isinstance(description, str):
        return description.removeprefix(digests.USER_CODE)
    return description
