"""Pivoted tables, budgets that bind a sweep, TensorBoard curves, and notebook displays."""

import struct

import jax.numpy as jnp
import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import Ball, InputError
from uapjax.research.reports.pivot import make_pivot_table

MODEL_NAME = "tests.helpers:make_random_affine_model"


class CountingAttack(uapjax.Attack):
    """Each step adds 0.001, and reports 30 gradients."""

    def plan(self, classifier, num_images):
        return uapjax.Plan(4, 100)

    def init(self, key, classifier):
        return jnp.zeros(classifier.input_shape)

    def step(self, key, delta, classifier, batch):
        return delta + 0.001, {"gradients": 30}


@pytest.fixture
def config(tmp_path):
    np.save(tmp_path / "fit.npy", make_random_images(40))
    np.save(tmp_path / "test.npy", make_random_images(40, seed=1))
    data = {"data": tmp_path / "fit.npy", "held_out": tmp_path / "test.npy"}
    return data | {"model": MODEL_NAME, "eps": 0.1, "gradients": 100}


def read_curve(directory, tag):
    """Return the values by step, from TensorBoard's records: length, CRC, event, CRC."""
    event_class = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    curve = {}
    for path in directory.iterdir():
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            event = event_class.FromString(content[12 : 12 + length])
            for value in event.summary.value:
                if value.tag == tag:
                    curve[event.step] = value.simple_value
            content = content[16 + length :]
    return curve


def make_records(rates, **settings):
    return [
        {"model": "resnet18", "attack": attack, "evaluated_on": victim, **settings}
        | {"seed": seed, "fooling_rate": rate + 0.02 * seed}
        for attack, attack_rates in rates.items()
        for victim, rate in zip(("resnet18", "vgg16", "my_net"), attack_rates, strict=True)
        for seed in (0, 1)
    ]


RATES = {"noise": (0.9, 0.5, 0.1), "df-uap": (0.8, 0.6, 0.2)}


def test_pivot_table_marks_best_and_white_box_and_averages_transfers():
    table = make_pivot_table(make_records(RATES), percent=True)
    assert table.to_markdown().splitlines()[:4] == [
        r"| attack | ResNet-18 | VGG-16 | my\_net | mean transfer |",
        "| --- | --- | --- | --- | --- |",
        r"| ProjectedNoise | **91.0 ± 1.4\*** | 51.0 ± 1.4 | 11.0 ± 1.4 | 31.0 ± 1.4 |",
        r"| DF-UAP | 81.0 ± 1.4\* | **61.0 ± 1.4** | **21.0 ± 1.4** | **41.0 ± 1.4** |",
    ]
    assert table.to_latex().count(r"\textbf{") == table._repr_html_().count("<b>") == 4


def test_pivot_table_never_averages_or_compares_different_radii():
    table = make_pivot_table(make_records(RATES, eps=4 / 255) + make_records(RATES, eps=0.1))
    assert [row["eps"] for row in table.rows] == ["4/255", "4/255", "0.1", "0.1"]
    assert len(table.bold_cells) == 8


def test_sweep_budget_binds_every_attack_and_report_pivots(config, tmp_path):
    attacks = ["noise", "df_uap", "deepfool", "fast-deepfool", CountingAttack]
    attacks.append(uapjax.presets.spgd(Ball("linf", 0.1), batch_size=10))
    results = uapjax.sweep(config | {"attack": attacks}, tmp_path / "out")
    assert [result.error for result in results] == 6 * [None]
    stored = [uapjax.load_perturbation(f"{result.folder}/perturbation.npz") for result in results]
    assert all(0 < perturbation.meta["gradients"] <= 100 for perturbation in stored)
    assert stored[4].meta["gradients"] == 90 and stored[4].linf == pytest.approx(0.003)

    table = uapjax.report(tmp_path / "out", rows="attack")
    rates = {row["attack"]: row[table.columns[-1]] for row in table.rows}
    assert len(table.rows) == 6 and rates["DF-UAP"] == f"{results[1].scores[0]['fooling_rate']:.3f}"
    assert r"\textbf" in (tmp_path / "out/report.tex").read_text()
    for options in ({"rows": "atack"}, {"value": "fooling"}, {"columns": "attack"}):
        with pytest.raises(InputError, match=next(iter(options))):
            uapjax.report(tmp_path / "out", **options)


def test_sweep_writes_curves_and_passes_cell_to_callback(config, tmp_path):
    pytest.importorskip("tensorboardX")
    losses = {0: {}, 1: {}}

    def record_loss(step, info, cell):
        losses[cell.seed][step] = float(info["loss"])

    config |= {"seed": [0, 1]}
    uapjax.sweep(config, tmp_path / "out", callback=record_loss, tensorboard=tmp_path / "live")
    results = uapjax.sweep(config, tmp_path / "out", tensorboard=tmp_path / "reused")
    assert losses[0] != losses[1] and len(losses[0]) == 25
    for result in results:
        for name in ("live", "reused"):
            assert (
                read_curve(tmp_path / name / result.cell.name, "loss") == losses[result.cell.seed]
            )


def test_notebook_display_escapes_class_names():
    model = make_random_affine_model().replace(class_names=tuple(f"<i>{n}" for n in range(5)))
    perturbation = uapjax.Perturbation.of(np.full((4, 4, 1), 0.3))
    page = uapjax.evaluate(model, make_random_images(20), perturbation)._repr_html_()
    assert "&lt;i&gt;" in page and "<i>" not in page
    assert perturbation._repr_html_().startswith('<img src="data:image/png;base64,')
