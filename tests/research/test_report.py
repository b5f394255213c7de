"""`uapjax.report` on synthetic results, and the output formats of `Table`."""

import csv
import json
import shutil
import subprocess

import pytest

import uapjax
from uapjax.research.reports.tables import Table

# It has characters that are special in spreadsheets, Markdown, LaTeX and Matplotlib.
MODEL_NAME = "=_a&b$\\c$|"


def write_cell(directory, fooling_rate, **overrides):
    """Add a cell with one score to the sweep in `directory`."""
    cell = {"model": MODEL_NAME, "attack": "noise", "norm": "linf", "eps": 10 / 255, "seed": 0}
    cell |= overrides
    score = {
        "evaluated_on": cell["model"],
        "held_out": "test",
        "held_out_split": None,
        "n": 10,
        "fooling_rate": fooling_rate,
        "random_fooling_rate": None,
        "targeted_rate": None,
        "clean_accuracy": None,
        "attacked_accuracy": None,
        "overlap": None,
    }
    cell_directory = directory / str(len(list(directory.iterdir())))
    cell_directory.mkdir()
    record = {"format": 1, "cell": cell, "scores": [score]}
    (cell_directory / "result.json").write_text(json.dumps(record))


def read_csv_rows(directory):
    return list(csv.DictReader((directory / "report.csv").read_text().splitlines()))


def test_report_with_several_seeds_gives_mean_and_standard_deviation(tmp_path):
    for seed, rate in enumerate((0.5, 0.6, 0.7)):
        write_cell(tmp_path, rate, seed=seed)
    (row,) = uapjax.report(tmp_path).rows
    assert (row["fooling rate"], row["n"], row["eps"]) == ("0.60 ± 0.10", 3, "10/255")
    (csv_row,) = read_csv_rows(tmp_path)
    assert float(csv_row["fooling_rate_mean"]) == pytest.approx(0.6)
    assert float(csv_row["fooling_rate_sd"]) == pytest.approx(0.1)


def test_report_escapes_model_name_in_each_format(tmp_path):
    for seed in range(3):
        write_cell(tmp_path, 0.5, seed=seed)
    assert MODEL_NAME in str(uapjax.report(tmp_path))
    assert read_csv_rows(tmp_path)[0]["model"] == "'" + MODEL_NAME
    latex = (tmp_path / "report.tex").read_text()
    assert r"=\_a\&b\$\textbackslash{}c\$\textbar{} & noise" in latex
    assert r"| =\_a\&b\$\\c\$\| | noise" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "report.pdf").read_bytes().startswith(b"%PDF")


def test_report_with_different_settings_gives_separate_rows(tmp_path):
    for overrides in ({}, {"eps": 0.1}, {"penalty": 0.0}, {"penalty": 0.5}, {"model": "_b"}):
        write_cell(tmp_path, 0.25, **overrides)
    rows = uapjax.report(tmp_path, percent=True).rows
    assert [(row["fooling rate (%)"], row["n"]) for row in rows] == [("25.0", 1)] * 5
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_report_with_unequal_gradient_budgets_keeps_latex_column(tmp_path):
    write_cell(tmp_path, 0.25, model="m", gradients=100)
    write_cell(tmp_path, 0.5, model="m", attack="sga", gradients=8000)
    uapjax.report(tmp_path)
    latex = (tmp_path / "report.tex").read_text()
    for expected_cell in ("& gradients &", "& 100 &", "& 8000 &"):
        assert expected_cell in latex


def test_report_ignores_result_file_of_other_program(tmp_path):
    write_cell(tmp_path, 0.25)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/result.json").write_text("[1, 2]")
    assert len(uapjax.report(tmp_path).rows) == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(("column_count", "row_count"), [(3, 2), (9, 5), (30, 90)])
def test_table_to_latex_compiles_and_fits_page(tmp_path, column_count, row_count):
    names = ["Моя сеть", "café ß 猫", MODEL_NAME, "WWWW/a-very-long-path/to/some/model.safetensors"]
    cells = {f"attacked accuracy {index}": "0.987 ± 0.012" for index in range(column_count - 2)}
    rows = [{"model": names[index % 4], "n": index, **cells} for index in range(row_count)]
    latex = Table(rows).to_latex()
    (tmp_path / "report.tex").write_text(latex)
    (tmp_path / "page.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}"
        r"\begin{document}\noindent\input{report}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "page"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"Overfull" not in log
    assert "{Моя}{Moya}" in latex


def test_table_to_csv_escapes_formula_text_but_not_negative_number():
    assert "-1.5,'-x" in Table([{"a": -1.5, "b": "-x\x1b[2J"}]).to_csv()


def test_table_as_text_removes_control_characters():
    assert "\x1b" not in str(Table([{"a": -1.5, "b": "-x\x1b[2J"}]))


def test_table_as_text_does_not_parse_text_as_numbers():
    text = str(Table([{"name": "007"}, {"name": "1e3"}, {"name": "0.50"}]))
    assert text.splitlines()[2:] == ["007", "1e3", "0.50"]
