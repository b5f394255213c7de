"""After any one input changes, a repeated sweep or study equals one in a fresh directory."""

import random
import shutil

import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_images, save_image
from uapjax.research.reports.results import read_groups

MODEL_SOURCE = """import numpy as np, uapjax
WEIGHTS = np.random.default_rng({weights}).normal(size=(16, 4)).astype("f")
NAMES = [["a", "b", "c", "d"], ["c", "d", "b", "a"]]
def apply(weights, x): return (x.reshape(len(x), -1) - 0.5) @ weights + np.arange(4) * {bias} / 9
def make(): return uapjax.Classifier.from_function(apply, WEIGHTS, (4, 4, 1), class_names=NAMES[0])
def make_victim():
    return make().replace(
        params=WEIGHTS + {victim_weights} * WEIGHTS[::-1],
        class_names=tuple(NAMES[{victim_names}]),
        preprocessing=uapjax.Preprocessing(4 + 2 * {preprocessing}),
    )
"""
TRANSFORM_SOURCE = """import jax, numpy as np
def traced(key, x):
    return jax.numpy.where(jax.random.uniform(key) < 0.3 + {probability} / 2, 1 - x, x)
def untraced(key, x): return np.asarray(traced(key, x))
def loss(logits, labels): return -logits[np.arange(len(logits)), labels] + {loss} * logits[:, 0]
"""
TORCH_SOURCE = """import numpy as np, torch, uapjax
GAIN = 1 + {constant}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed({torch_weights})
        self.linear = torch.nn.Linear(16, 4)
        self.offsets = (0.5, {attribute} / 4)
    def forward(self, x):
        x = x.flatten(1)
        is_faint = x.std(1, keepdim=True) < 0.15  # true for real images, and false for noise
        x = x + {branch} * is_faint * x.flip(1) / 4
        return self.linear(x ** GAIN - sum(self.offsets))
def make(): return uapjax.Classifier.from_torch(Net(), (4, 4, 1), translate=False)
def make_wrapped():
    return uapjax.Encoder.from_torch(Net(), (4, 4, 1), translate=False).with_head(np.eye(4))
"""
MODEL_INPUTS = ("weights", "bias", "victim_weights", "victim_names", "preprocessing")
DATA_INPUTS = ("fit_images", "held_out_images", "fit_labels", "held_out_labels")
INPUTS = (*MODEL_INPUTS, *DATA_INPUTS, "probability", "loss")
TORCH_INPUTS = ("constant", "attribute", "torch_weights", "branch")


def write_inputs(directory, changed_input=None):
    values = {name: int(name == changed_input) for name in (*INPUTS, *TORCH_INPUTS)}
    sources = {"model": MODEL_SOURCE, "parts": TRANSFORM_SOURCE, "net": TORCH_SOURCE}
    for name, source in sources.items():
        (directory / f"{name}.py").write_text(source.format(**values))
    for seed, split in enumerate(("fit", "held_out")):
        images = make_random_images(40, (6, 6, 1), seed=2 * seed + values[f"{split}_images"])
        for index, image in enumerate(images):
            save_image(directory / split / f"{index}.png", np.uint8(image * 255))
        labels = np.random.default_rng(values[f"{split}_labels"]).choice(list("abcd"), 40)
        rows = (f"{index}.png,{label}\n" for index, label in enumerate(labels))
        (directory / split / "labels.csv").write_text("".join(rows))


def run_sweep(directory, out, model="model.py:make", through="parts.py:traced"):
    """Return each cell's perturbation and scores."""
    (directory / "sweep.toml").write_text(
        f'model = "{model}"\ntransfer_to = ["model.py:make_victim"]\ndata = "fit"\n'
        f'held_out = "held_out"\nheld_out_through = "{through}"\nnum_images = 12\neps = 0.1\n'
        'check = false\ntarget = 1\ngradients = 8\nloss = "parts.py:loss"\n'
    )
    (result,) = uapjax.sweep(directory / "sweep.toml", directory / out)
    assert result.error is None
    return uapjax.load_perturbation(result.folder).delta.tolist(), result.scores


def run_study(directory, out):
    pytest.importorskip("tyro")
    from uapjax.research.presets import ExperimentConfig
    from uapjax.research.settings import make_attack_settings
    from uapjax.research.study import Study

    for split in ("fit", "held_out"):  # a study refuses random labels
        (directory / split / "labels.csv").unlink(missing_ok=True)
    config = ExperimentConfig(
        out=str(directory / out),
        models=(f"{directory}/model.py:make", f"{directory}/model.py:make_victim"),
        data=str(directory / "fit"),
        held_out=str(directory / "held_out"),
        num_images=12,
        l2_eps="1",
        settings=make_attack_settings("noise", "0.1", gradients=8, target=1),
    )
    study = Study(config, "study", all_models=True)
    perturbation = study.craft()
    evaluations = [study.evaluate(perturbation, model) for model in study.models]
    scores = [(result.to_dict(), result.attacked.tolist()) for result in evaluations]
    return perturbation.delta.tolist(), scores


def assert_rerun_equals_fresh_run(directory, run, changed_inputs):
    write_inputs(directory)
    original = run(directory, "original")
    assert run(directory, "original") == original
    for name in changed_inputs:
        shutil.copytree(directory / "original", directory / f"rerun-{name}")
        write_inputs(directory, name)
        expected = run(directory, f"fresh-{name}")
        assert expected != original, name
        assert run(directory, f"rerun-{name}") == expected, name


def test_sweep_after_random_change_equals_fresh_sweep(tmp_path):
    changed_inputs = ["fit_labels", "probability", *random.Random(0).sample(INPUTS, 3)]
    assert_rerun_equals_fresh_run(tmp_path, run_sweep, dict.fromkeys(changed_inputs))
    # Corrected labels select another subset, whose scores replace the old ones.
    for changed_input in ("fit_labels", None):
        write_inputs(tmp_path, changed_input)
        _, scores = run_sweep(tmp_path, "rerun-fit_labels")
        groups = read_groups(tmp_path / "rerun-fit_labels")
        assert [group.scores[0].measurements["l2"] for group in groups] == 2 * [scores[0]["l2"]]


def test_study_after_random_change_equals_fresh_study(tmp_path):
    others = random.Random(1).sample([*MODEL_INPUTS[:3], "fit_images", "held_out_images"], 2)
    assert_rerun_equals_fresh_run(tmp_path, run_study, ["preprocessing", "victim_names", *others])


def test_sweep_with_untraced_transform_is_scored_again(tmp_path):
    def run(directory, out):
        return run_sweep(directory, out, through="parts.py:untraced")

    assert_rerun_equals_fresh_run(tmp_path, run, ["probability"])


@pytest.mark.parametrize("factory", ["make", "make_wrapped"])
def test_run_id_of_callback_model_follows_its_behavior(tmp_path, factory):
    pytest.importorskip("torch")
    attack = uapjax.ProjectedNoise(uapjax.Ball("linf", 0.1), gradients=4)

    def craft_after_change(changed_input):
        write_inputs(tmp_path, changed_input)
        model = uapjax.load_model(f"{tmp_path}/net.py:{factory}")
        return uapjax.craft(model, make_random_images(8), attack, out=tmp_path / "out").delta

    np.testing.assert_array_equal(craft_after_change(None), craft_after_change(None))
    for changed_input in TORCH_INPUTS:
        with pytest.raises(uapjax.InputError, match="different run"):
            craft_after_change(changed_input)


def test_sweep_of_edited_callback_model_equals_fresh_sweep(tmp_path):
    pytest.importorskip("torch")

    def run(directory, out):
        return run_sweep(directory, out, model="net.py:make")

    assert_rerun_equals_fresh_run(tmp_path, run, ["constant"])
