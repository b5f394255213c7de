"""The result of an audit, and its files."""

import dataclasses
import html
import textwrap
from typing import Any

from uapjax.pytree import format_repr
from uapjax.research.reports.tables import Table
from uapjax.store import storage
from uapjax.store.perturbation import FILE_NAME, Perturbation

FILE_NAMES = ("audit.json", "audit.md", FILE_NAME)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class AuditResult:
    """The worst case that an audit found. Rates are in [0, 1], and on the held-out images.

    Attributes:
        protocol: the name and version of the protocol.
        n: the number of held-out images.
        fooling_rate: the fraction of predictions that `perturbation` changes.
        interval: its 95% Wilson interval.
        robust_accuracy: the accuracy under `perturbation`; None without labels.
        robust_accuracy_interval: its 95% Wilson interval.
        clean_accuracy: the accuracy on the clean images; None without labels.
        random_fooling_rate: the fooling rate of random noise of the same size.
        draws: the number of draws that the rates are the mean of; 1 unless the model is random.
        attack: the name of the attack that made `perturbation`.
        perturbation: the one with the highest rate on the validation images.
        rows: a dict for each attack, with its `attack`, `access`, `validation_fooling_rate`, and
            its cost in `gradients` of the model and in `queries` without a gradient.
        warnings: the evidence that the gradient is masked; empty for an ordinary model.
        assumed_normalization: the normalisation that was assumed for a bare checkpoint.
    """

    protocol: str
    n: int
    fooling_rate: float
    interval: tuple[float, float]
    robust_accuracy: float | None
    robust_accuracy_interval: tuple[float, float] | None
    clean_accuracy: float | None
    random_fooling_rate: float
    draws: int
    attack: str
    perturbation: Perturbation
    rows: tuple[dict[str, Any], ...]
    warnings: tuple[str, ...]
    assumed_normalization: str | None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON, with the threat in place of the perturbation."""
        fields = {name: value for name, value in vars(self).items() if name != "perturbation"}
        return fields | {"ball": self.perturbation.ball.to_dict()}

    def to_files(self) -> dict[str, bytes]:
        contents = (
            storage.to_json(self.to_dict(), indent=1).encode(),
            self._to_markdown().encode(),
            self.perturbation.to_bytes(),
        )
        return dict(zip(FILE_NAMES, contents, strict=True))

    def _make_tables(self) -> tuple[Table, Table]:
        """Return the scores, and the rows of the attacks."""
        scores = {
            "fooling rate": _format_rate(self.fooling_rate, self.interval),
            "random noise, same size": _format_rate(self.random_fooling_rate),
            "robust accuracy": _format_rate(self.robust_accuracy, self.robust_accuracy_interval),
            "clean accuracy": _format_rate(self.clean_accuracy),
            "strongest attack": self.attack,
            "size": self.perturbation.size,
            "assumed normalisation": self.assumed_normalization,
            "draws": self.draws > 1 and self.draws,
        }
        titles = f"audit {self.protocol}", f"on {self.n:,} held-out images"
        attack_rows = [
            {
                "attack": row["attack"],
                "reads": row["access"],
                "validation rate": _format_rate(row["validation_fooling_rate"]),
                "gradients": f"{row['gradients']:,}",
                "queries": f"{row['queries']:,}",
            }
            for row in self.rows
        ]
        score_rows = [dict(zip(titles, item, strict=True)) for item in scores.items() if item[1]]
        return Table(score_rows), Table(attack_rows)

    def _to_markdown(self) -> str:
        warnings = [f"**Warning:** {warning}\n" for warning in self.warnings]
        return "\n".join([*map(Table.to_markdown, self._make_tables()), *warnings])

    def _repr_html_(self) -> str:
        warnings = [f"<p><b>Warning:</b> {html.escape(warning)}</p>" for warning in self.warnings]
        tables = map(Table._repr_html_, self._make_tables())
        return "".join([*warnings, *tables, self.perturbation._repr_html_()])

    def __str__(self) -> str:
        warnings = [textwrap.fill(f"warning: {warning}", 100) for warning in self.warnings]
        return "\n\n".join([*map(str, self._make_tables()), *warnings])

    def __repr__(self) -> str:
        names = ("protocol", "fooling_rate", "robust_accuracy", "attack", "warnings")
        return format_repr(AuditResult, {name: getattr(self, name) for name in names})


def _format_rate(rate: float | None, interval: tuple[float, float] | None = None) -> str | None:
    suffix = f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
    return None if rate is None else f"{rate:.1%}{suffix}"
