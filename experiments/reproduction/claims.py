"""Write claims.md, which compares each finding of the paper with the scripts' results."""

from typing import Any

from uapjax.errors import InputError
from uapjax.research.reports.tables import Table
from uapjax.store import outputs, storage

from .findings import FINDINGS, ClaimResult, Finding

PAGE_NAME = "claims.md"
_INTRODUCTION = """\
# The paper's claims, and these results

The paper is "Universal adversarial perturbations" (Moosavi-Dezfooli, Fawzi, Fawzi and Frossard,
CVPR 2017). Its figures are for ImageNet. Ours are on held-out images, and are means over seeds
unless a finding is about seeds.
"""
_VERDICT_RULES = """\
## How the verdicts are reached

A finding **holds** if it passes both of its tests, **holds in part** if it passes only the first,
and otherwise **does not hold**. The tests are the same for every preset.
"""


def _get_verdict(result: ClaimResult | None) -> str:
    if result is None:
        return "not tested"
    if not result.has_effect:
        return "does not hold"
    return "holds" if result.has_full_size else "holds in part"


def _read_records(directory: storage.Directory, finding: Finding) -> list[dict[str, Any]]:
    """Return the contents of the finding's result files, or an empty list if one is missing."""
    records = []
    for stem in finding.file_stems:
        contents = directory.read(f"{stem}.json")
        if not contents:
            return []
        records.append(storage.from_json(contents, f"{directory}/{stem}.json"))
    return records


def _describe_setup(setup: dict[str, Any]) -> dict[str, Any]:
    """Return the cells of the table "What was run" for the `setup` of a result file."""
    attack_settings = dict(setup["attack"])
    attack = attack_settings.pop("attack")
    ball = f"{attack_settings.pop('norm')} {attack_settings.pop('eps')}"
    overrides = [f"{key}={value}" for key, value in attack_settings.items()]
    return {
        "attack": ", ".join([attack, ball, *overrides]),
        "models": ", ".join(setup["models"]),
        "fit images": f"{setup['fit_images']:,}",
        "held out": f"{setup['held_out_images']:,}",
        "seeds": len(setup["seeds"]),
    }


def _format_page(verdict_rows: list[dict[str, Any]], setup_rows: list[dict[str, Any]]) -> str:
    causes = [
        f"- **Finding {row['#']}.** {finding.common_cause}\n"
        for finding, row in zip(FINDINGS, verdict_rows, strict=True)
        if row["verdict"] in ("holds in part", "does not hold")
    ]
    test_rows = [
        {"#": number, "the effect": finding.effect_test, "its size": finding.size_test}
        for number, finding in enumerate(FINDINGS, start=1)
    ]
    sections = [_INTRODUCTION, Table(verdict_rows).to_markdown()]
    if causes:
        sections += ["## The usual causes where a finding falls short\n", "".join(causes)]
    sections += ["## What was run\n", Table(setup_rows).to_markdown()]
    sections += [_VERDICT_RULES, Table(test_rows).to_markdown()]
    return "\n".join(sections)


def write_claims_page(location: storage.Location) -> list[dict[str, Any]]:
    """Write claims.md from the result files in the directory `location`.

    Returns:
        The rows of the page's table of verdicts, one for each finding.
    """
    directory = storage.Directory(location)
    verdict_rows = []
    setup_rows = []
    for number, finding in enumerate(FINDINGS, start=1):
        records = _read_records(directory, finding)
        try:
            result = finding.evaluate(*records) if records else None
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{directory}/{finding.file_stems[0]}.json lacks a required value ({error}); "
                "run that script again"
            ) from error
        verdict_rows.append(
            {
                "#": number,
                "finding": finding.claim,
                "the paper": finding.paper_result,
                "ours": result.summary if result else None,
                "verdict": _get_verdict(result),
            }
        )
        if result:
            setup = _describe_setup(records[0]["setup"])
            setup_rows.append({"#": number, "results": finding.file_stems[0], **setup})
    if not setup_rows:
        raise InputError(f"directory {directory} contains no results of the experiment scripts")
    with directory.acquire_lock(wait=True):
        outputs.write_outputs(
            directory, {PAGE_NAME: _format_page(verdict_rows, setup_rows).encode()}
        )
    return verdict_rows
