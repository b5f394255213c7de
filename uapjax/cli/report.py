"""`uapjax report`."""

import dataclasses

import tyro

import uapjax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Write tables and plots from a sweep's stored results."""

    directory: tyro.conf.Positional[str]
    """The sweep's directory."""
    out: str | None = None
    """The directory for the report files; by default, the sweep's."""
    percent: bool = False
    """Show 60.0 in place of 0.60."""
    rows: str | None = None
    """Pivot the table as for a paper, with this setting down the rows; by default attack."""
    columns: str | None = None
    """Pivot it with this setting across the columns; by default evaluated_on."""
    value: str | None = None
    """Pivot it with this measurement in the cells; by default fooling_rate."""

    def run(self) -> None:
        table = uapjax.report(
            self.directory,
            self.out,
            percent=self.percent,
            rows=self.rows,
            columns=self.columns,
            value=self.value,
        )
        print(table)
        print(f"\n{self.out or self.directory}: report.md, .csv, .tex, .png and .pdf")
