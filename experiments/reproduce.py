"""Run every experiment, and write claims.md: each finding, the paper's result, ours, and a verdict.

    python experiments/reproduce.py --preset cifar --out DIR

Other flags are passed to each script. After an interruption, the same command resumes.
"""

import dataclasses
from pathlib import Path

from reproduction.claims import PAGE_NAME, write_claims_page
from reproduction.launcher import get_default_job_count, run_scripts

from uapjax.errors import check_choice, check_count
from uapjax.research.flags import parse_known_flags
from uapjax.research.program import handle_cli_errors
from uapjax.research.reports.tables import Table

# The slowest scripts start first, and those that reuse the most cached runs start last.
SCRIPTS = (
    "fooling_rates",
    "finetune",
    "mnist_noise",
    "subspace_svd",
    "sample_size",
    "diversity",
    "convergence",
    "baselines",
    "dominant_labels",
    "transfer_matrix",
)


@dataclasses.dataclass(frozen=True)
class Config:
    out: str = "out"
    """The output directory, for the runs, the results and claims.md."""
    jobs: int | None = None
    """The number of scripts that run concurrently; by default 2 on a CPU, otherwise 1."""
    only: tuple[str, ...] = SCRIPTS
    """The scripts to run. With no names, only write claims.md from the existing results."""


def main() -> None:
    config, script_flags = parse_known_flags(Config, description=__doc__)
    for name in config.only:
        check_choice("script", name, SCRIPTS)
    job_count = get_default_job_count() if config.jobs is None else config.jobs
    check_count("--jobs", job_count)

    scripts = [Path(__file__).with_name(f"{name}.py") for name in config.only]
    exit_status = run_scripts(scripts, ["--out", config.out, *script_flags], job_count)
    if exit_status != 0:
        raise SystemExit(exit_status)

    rows = write_claims_page(config.out)
    print(Table([{column: row[column] for column in ("#", "finding", "verdict")} for row in rows]))
    print(f"{config.out}/{PAGE_NAME}")


if __name__ == "__main__":
    with handle_cli_errors():
        main()
