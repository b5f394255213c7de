"""Groups of flags that commands and experiment scripts share. This module does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import tyro

if TYPE_CHECKING:
    from uapjax.core.threats import Threat


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttackSettings:
    """The attack and its threat model."""

    eps: str | None = None
    """The radius of the ball, for pixels from 0 to 1: 0.3, or 10/255."""
    patch: int | None = None
    """In place of a radius: the side, in pixels, of a square that is pasted on each image."""
    attack: str = "noise"
    """noise, data-free, gradient-free, deepfool, fast-deepfool, a preset, or file.py:Name."""
    norm: Literal["linf", "l2", "l1"] = "linf"
    """The norm of the ball."""
    overrides: tyro.conf.Suppress[Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """Values for the attack's own fields, by key."""
    argv: tyro.conf.Suppress[tuple[str, ...]] = ()
    """The attack's own flags, for `parse_attack_flags`."""

    def make_threat(self) -> "Threat":
        """Return the `Ball` or the `Patch` that these settings describe."""
        from uapjax.research.attack_factory import make_threat

        return make_threat(self.norm, self.eps, self.patch)


def make_attack_settings(
    attack: str, eps: str, norm: Literal["linf", "l2", "l1"] = "linf", **overrides: Any
) -> AttackSettings:
    """Return the settings of an experiment's preset. `overrides` set the attack's own fields."""
    return AttackSettings(attack=attack, eps=eps, norm=norm, overrides=overrides)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster:
    """The hosts of a multi-host job."""

    coordinator: str | None = None
    """HOST:PORT of the first host, or "auto" on a TPU pod or under Slurm."""
    num_processes: int | None = None
    """The number of hosts that run this command."""
    process_id: int | None = None
    """The index of this host, from 0."""
