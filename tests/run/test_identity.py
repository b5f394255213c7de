"""Changing one input recomputes exactly the results that depend on it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax.attacks.base import Algorithm
from uapjax.research import scores
from uapjax.research.reports.results import read_groups
from uapjax.run import crafting
from uapjax.run.jobs import Job
from uapjax.store import digests

MODEL_SOURCE = """import jax, numpy as np, uapjax
@jax.custom_vjp
def scale(x): return x * {gain}
scale.defvjp(lambda x: (scale(x), None), lambda _, g: (g * {slope},))
def make():
    weights = np.random.default_rng({weights}).normal(size=(16, 5)).astype("f")
    apply = lambda w, x: scale(x.reshape(len(x), -1) - 0.5) @ w
    return uapjax.Classifier.from_function(apply, weights, (4, 4, 1))
"""
ATTACK_SOURCE = """import jax.numpy as jnp, uapjax  # {comment}
class Custom(uapjax.Attack):
    size: float = {default}
    def plan(self, classifier, num_images): return uapjax.Plan(4, {steps})
    def init(self, key, classifier): return jnp.zeros(classifier.input_shape)
    def step(self, key, v, classifier, batch): return v + {rate} * self.size * batch.images[0], {{}}
"""
USER_ATTACK = "attack.py:Custom"
ALL_ATTACKS = {USER_ATTACK, "noise"}
# For each input: the attacks that are crafted again, and those that get a second row in the report.
EFFECTS = {
    "comment": (set(), set()),
    "labels": (set(), set()),
    "held_out": (set(), ALL_ATTACKS),
    **dict.fromkeys(("rate", "steps", "default"), ({USER_ATTACK}, {USER_ATTACK})),
    **dict.fromkeys(("weights", "gain", "slope", "data", "gradients"), (ALL_ATTACKS, ALL_ATTACKS)),
}
BALL = uapjax.Ball("linf", 0.1)


def run_sweep(directory, changed_input=None):
    values = {name: 1 + (name == changed_input) for name in EFFECTS}
    (directory / "model.py").write_text(MODEL_SOURCE.format(**values))
    (directory / "attack.py").write_text(ATTACK_SOURCE.format(**values))
    np.save(directory / "fit.npy", make_random_images(12, seed=values["data"]))
    images = make_random_images(20, seed=5 + values["held_out"])
    labels = np.arange(20) * values["labels"] % 5
    np.savez(directory / "test.npz", images=images, labels=labels)
    (directory / "sweep.toml").write_text(
        'model = "model.py:make"\ndata = "fit.npy"\nheld_out = "test.npz"\neps = 0.1\n'
        f'check = false\nattack = ["noise", "{USER_ATTACK}"]\n'
        f"gradients = {8 * values['gradients']}\n"
    )
    results = uapjax.sweep(directory / "sweep.toml", directory / "out")
    assert [result.error for result in results] == [None, None]
    return results, labels


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    run_sweep(directory)
    return directory


@pytest.mark.parametrize("changed_input", EFFECTS)
def test_sweep_with_one_changed_input_recomputes_only_dependent_results(
    finished_sweep, tmp_path, monkeypatch, changed_input
):
    shutil.copytree(finished_sweep, tmp_path, dirs_exist_ok=True)
    crafted_attacks = set()
    evaluations = []
    make_result = crafting._make_result

    def record_crafting(run):
        is_builtin = isinstance(run.job.algorithm, uapjax.ProjectedNoise)
        crafted_attacks.add("noise" if is_builtin else USER_ATTACK)
        return make_result(run)

    def record_evaluation(*args, **kwargs):
        evaluations.append(uapjax.evaluate(*args, **kwargs))
        return evaluations[-1]

    monkeypatch.setattr(crafting, "_make_result", record_crafting)
    monkeypatch.setattr(scores, "evaluate", record_evaluation)
    results, labels = run_sweep(tmp_path, changed_input)
    expected_attacks, extra_rows = EFFECTS[changed_input]
    assert crafted_attacks == expected_attacks
    is_held_out_changed = changed_input in ("labels", "held_out")
    assert len(evaluations) == (2 if is_held_out_changed else len(expected_attacks))
    if changed_input == "labels":
        assert results[0].scores[0]["clean_accuracy"] == np.mean(evaluations[0].clean == labels)
    groups = read_groups(tmp_path / "out")
    assert sorted(group.setting["attack"] for group in groups) == sorted(
        [*ALL_ATTACKS, *extra_rows]
    )
    assert all(len(group.scores) == 1 for group in groups)


@settings(suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 5), min_size=2, max_size=2))
def test_run_ids_are_equal_if_and_only_if_inputs_are_equal(inputs):
    def get_run_id(weights, data, radius, budget, seed):
        ball = uapjax.Ball("linf", 0.1 + radius / 1e6)
        attack = uapjax.ProjectedNoise(ball, gradients=8 + budget)
        job = Job(make_random_affine_model(weights), make_random_images(5, seed=data), attack, seed)
        return digests.compute_run_id(job.identity)

    assert (get_run_id(*inputs[0]) == get_run_id(*inputs[1])) == (inputs[0] == inputs[1])


def test_report_does_not_average_runs_with_different_weights(tmp_path):
    data_path = tmp_path / "x.npy"
    np.save(data_path, make_random_images(12))
    config = {"data": data_path, "held_out": data_path, "eps": 0.1, "gradients": 8}
    for weights, seeds in ((1, [0, 1]), (2, [2, 3, 4])):
        (tmp_path / "m.py").write_text(MODEL_SOURCE.format(weights=weights, gain=1, slope=1))
        overrides = {"model": f"{tmp_path}/m.py:make", "seed": seeds, "num_images": 8}
        uapjax.sweep(config | overrides, tmp_path / "out")
    rows = uapjax.report(tmp_path / "out").rows
    assert sorted(row["n"] for row in rows) == [2, 3]
    assert rows[0]["weights"] != rows[1]["weights"]


def test_identity_changes_when_apply_of_builtin_model_is_replaced(lenet, digits):
    replaced = lenet.replace(apply=lambda params, x: jax.nn.tanh(lenet.apply(params, x)))
    attack = uapjax.ProjectedNoise(BALL)
    images = digits[1][:4]
    assert Job(replaced, images, attack).identity != Job(lenet, images, attack).identity


@pytest.mark.parametrize(
    ("attack", "changed_class", "is_affected"),
    [
        (uapjax.ProjectedNoise(BALL), uapjax.ProjectedNoise, True),
        (uapjax.ProjectedNoise(BALL), Algorithm, True),
        (uapjax.ProjectedNoise(BALL), uapjax.Ball, True),
        (uapjax.ProjectedNoise(BALL), uapjax.UniversalDeepFool, False),
        (uapjax.DataFree(BALL), uapjax.ProjectedNoise, True),
    ],
    ids=["own class", "shared base", "part", "unrelated class", "superclass"],
)
def test_identity_changes_with_behavior_version_of_bases_and_parts(
    attack, changed_class, is_affected, monkeypatch
):
    original = Job(make_random_affine_model(), make_random_images(5), attack).identity
    next_version = getattr(changed_class, "behavior_version", 1) + 1
    monkeypatch.setattr(changed_class, "behavior_version", next_version, raising=False)
    assert (
        Job(make_random_affine_model(), make_random_images(5), attack).identity != original
    ) == is_affected


PRINT_IDENTITIES = """
import numpy as np, uapjax
from uapjax.run.jobs import Job
class Subclass(uapjax.UniversalDeepFool): pass
ball = uapjax.Ball("linf", 0.1)
inner = uapjax.Classifier.from_function(lambda _, x: x[:, 0, 0], None, (8, 8, 3))
model = uapjax.Classifier.from_function(lambda _, x: 2 * inner(x), None, (8, 8, 3))
user_loss = lambda logits, labels: logits.sum(axis=-1)
print(uapjax.__file__)
for attack in (
    uapjax.ProjectedNoise(ball),
    uapjax.ProjectedNoise(ball, loss=user_loss, through="jpeg:75", augment=True),
    Subclass(ball, block_size=4, screen=True),
):
    print(Job(model, np.zeros((8, 8, 8, 3), np.uint8), attack).identity)
"""


def test_identity_is_unchanged_by_renaming_functions_in_package_source(tmp_path):
    """The copy renames every private function, and every function that is compiled by name."""
    package = Path(uapjax.__file__).parent
    copy = shutil.copytree(package, tmp_path / "uapjax", ignore=shutil.ignore_patterns("*.pyc"))
    sources = {path: path.read_text() for path in copy.rglob("*.py")}
    pattern = r"^def (_[a-z]\w+)\(|^@.*jax\.(?:jit|custom_).*\ndef (\w+_\w+)\("
    matches = re.findall(pattern, "\n".join(sources.values()), re.MULTILINE)
    names = {"".join(match) for match in matches}
    assert len(names) > 100
    any_name = re.compile(rf"\b({'|'.join(names)})\b")
    for path, source in sources.items():
        path.write_text(any_name.sub(r"\1_with_a_much_longer_name", source))

    def get_identities(root):
        command = [sys.executable, "-c", PRINT_IDENTITIES]
        process = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
        assert process.returncode == 0, process.stderr[-3000:]
        imported_path, *identities = process.stdout.splitlines()
        assert Path(imported_path).is_relative_to(root)
        return identities

    assert get_identities(tmp_path) == get_identities(package.parent)
