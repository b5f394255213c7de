"""The verdicts of claims.md on synthetic and committed results, and the scripts' score cache."""

import shutil

import numpy as np
import pytest

import uapjax
from experiments.reproduction.claims import write_claims_page
from tests.helpers import ROOT, make_random_affine_model, make_random_images
from uapjax.research.scores import evaluate_cached
from uapjax.store import storage

SETUP = {
    "attack": {"attack": "deepfool", "norm": "linf", "eps": "10/255"},
    "models": ["a|b"],
    "fit_images": 9,
    "held_out_images": 9,
    "classes": 10,
    "seeds": [0],
}


def get_verdicts(directory, **rows_by_script):
    """Write a result file for each script, and then claims.md. Return each finding's verdict."""
    for script, rows in rows_by_script.items():
        (directory / f"{script}.json").write_text(storage.to_json({"setup": SETUP, "rows": rows}))
    return [row["verdict"] for row in write_claims_page(directory)]


@pytest.mark.parametrize(
    ("min_rate", "expected"), [(0.75, "holds"), (0.7, "holds in part"), (0.3, "does not hold")]
)
def test_fooling_rate_verdict_depends_on_model_with_lowest_mean(tmp_path, min_rate, expected):
    rows = [
        {"model": model, "norm": "linf", "fooling_rate": rate, "random_rate": 0.2}
        for model, rate in (("a", 0.9), ("b", min_rate - 0.1), ("b", min_rate + 0.1))
    ]
    assert get_verdicts(tmp_path, fooling_rates=rows) == [expected] + ["not tested"] * 8
    page = (tmp_path / "claims.md").read_text()
    assert f"{100 * min_rate:.1f} to 90.0%" in page
    assert r"a\|b" in page
    assert ("**Finding 1.**" in page) == (expected != "holds")


def test_adversarial_training_verdict_depends_on_strongest_attack(tmp_path):
    rates_by_model = {
        "undefended": {"deepfool": 0.8, "noise": 0.8},
        "fine-tuned, round 1": {"deepfool": 0.6, "noise": 0.8},
        "adversarial training": {"deepfool": 0.01, "noise": 0.7},
    }
    rows = [
        {
            "model": model,
            "attack": attack,
            "fooling_rate": rate,
            "attacked_accuracy": 0.9 - rate,
            "clean_accuracy": 0.9,
        }
        for model, rates in rates_by_model.items()
        for attack, rate in rates.items()
    ]
    assert get_verdicts(tmp_path, finetune=rows)[7:] == ["holds", "does not hold"]


def test_write_claims_page_without_results_raises(tmp_path):
    with pytest.raises(uapjax.InputError, match="no results"):
        write_claims_page(tmp_path)


def test_write_claims_page_with_missing_column_names_file(tmp_path):
    with pytest.raises(uapjax.InputError, match=r"diversity\.json lacks"):
        get_verdicts(tmp_path, diversity=[{"seed": 0}])


@pytest.mark.parametrize("preset", ["cifar", "mnist", "imagenet-small"])
def test_write_claims_page_on_committed_results_reproduces_committed_page(tmp_path, preset):
    results_directory = ROOT / "experiments/results" / preset
    for path in results_directory.glob("*.json"):
        shutil.copy(path, tmp_path)
    assert "not tested" not in get_verdicts(tmp_path)
    assert (tmp_path / "claims.md").read_bytes() == (results_directory / "claims.md").read_bytes()


def test_score_cache_reuses_entry_only_for_equal_inputs(tmp_path):
    model = make_random_affine_model()
    images = make_random_images(40)
    labels = np.asarray(model(images)).argmax(axis=1)
    delta = make_random_images(1, seed=1)[0] - 0.5

    def evaluate(classifier=model, data=(images, labels), perturbation=delta, **options):
        reader = uapjax.Reader(data, classifier)
        return evaluate_cached(
            storage.Directory(tmp_path), classifier, reader, perturbation, **options
        )

    variants = [
        {},
        {"classifier": model.with_params((model.params[0] * 2, model.params[1] * 2))},
        {"data": (images[::-1], labels[::-1])},
        {"data": (images, np.append(labels[:-1], (labels[-1] + 1) % 5))},
        {"perturbation": -delta},
        {"clip": False},
        {"through": uapjax.transforms.Blur(1.0)},
        {"through": uapjax.transforms.Blur(2.0)},
    ]
    for expected_entry_count, overrides in enumerate(variants, start=1):
        computed = evaluate(**overrides)
        cached = evaluate(**overrides)
        assert cached == computed
        np.testing.assert_array_equal(cached.attacked, computed.attacked)
        assert len(list(tmp_path.glob("*.npz"))) == expected_entry_count
