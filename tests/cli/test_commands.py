"""The `uapjax` command: its subcommands, its help and its error messages."""

import json
import os

import numpy as np
import pytest
from PIL import Image

import uapjax
from tests.helpers import ROOT, save_image, start_process, wait_for_process

INPUT_FLAGS = ("--model", "lenet", "--data", "digits")
CRAFT_COMMAND = "craft --model lenet --data digits --out OUT"


def test_craft_evaluate_apply_on_digits_produce_an_effective_attack(cli, tmp_path, digits):
    craft_args = ["craft", *INPUT_FLAGS, "--eps", "77/255", "--num-images", 500]
    craft_args += ["--gradients", 1000, "--out", tmp_path / "run"]
    assert cli(*craft_args)[0] == 0
    assert Image.open(tmp_path / "run/perturbation.png").width > 500
    assert "reusing" in cli(*craft_args)[2]
    status, _, stderr = cli(*craft_args, "--seed", 1)
    assert status == 2
    assert "different run" in stderr

    perturbation_path = tmp_path / "run/perturbation.npz"
    evaluate_args = ["evaluate", perturbation_path, *INPUT_FLAGS]
    evaluation = json.loads(cli(*evaluate_args, "--json")[1])
    assert evaluation["n"] == 1000
    assert evaluation["fooling_rate"] > 0.5 > evaluation["random_fooling_rate"]
    _, _, stderr = cli(*evaluate_args, "--split", "train", "--no-controls")
    assert "500 of these 4000 images overlap" in stderr

    image = digits[1][0]
    image_path = save_image(tmp_path / "in/seven.bmp", image)
    apply_args = ["apply", perturbation_path, image_path, "--out", tmp_path / "attacked"]
    assert cli(*apply_args)[0] == 0
    delta = np.load(perturbation_path)["delta"]
    expected = np.clip(image + np.rint(delta * 255), 0, 255)[..., 0]
    np.testing.assert_array_equal(Image.open(tmp_path / "attacked/seven.png"), expected)


def test_apply_with_foreign_file_crops_and_excludes_outputs_from_data(cli, tmp_path):
    np.save(tmp_path / "v.npy", np.zeros((224, 224, 3)))
    padded_image = np.pad(np.full((224, 224, 3), 99, np.uint8), ((16, 16), (16, 16), (0, 0)))
    save_image(tmp_path / "in/a.png", padded_image)

    assert cli("apply", tmp_path / "v.npy", tmp_path / "in", "--out", tmp_path / "in/out")[0] == 0

    assert (np.asarray(Image.open(tmp_path / "in/out/a.png")) == 99).all()
    assert len(uapjax.load_data(tmp_path / "in")) == 1
    assert len(uapjax.load_data(tmp_path / "in/out")) == 1


@pytest.mark.parametrize("location", ["tests.helpers", f"{ROOT}/tests/helpers.py"])
def test_craft_with_model_factory_meets_goal(cli, tmp_path, location):
    np.save(tmp_path / "images.npy", np.random.default_rng(0).random((20, 4, 4)))
    input_flags = (
        "--model",
        f"{location}:make_random_affine_model",
        "--data",
        tmp_path / "images.npy",
    )
    attack_flags = ("--attack", "deepfool", "--eps", 0.5, "--goal", 0.5)
    _, stdout, _ = cli("craft", *input_flags, *attack_flags, "--out", tmp_path / "run")
    assert "goal met" in stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{CRAFT_COMMAND} --eps 10", "10/255"),
        (f"{CRAFT_COMMAND} --eps 1/0", "fraction"),
        (f"{CRAFT_COMMAND} --eps 200 --norm l2", "200/255"),
        (f"{CRAFT_COMMAND}", "--eps"),
        (f"{CRAFT_COMMAND} --eps 0.1 --gradeints 5", "--gradeints"),
        (f"{CRAFT_COMMAND} --eps 0.1 --gradients 2.5", "gradients='2.5'"),
        (f"{CRAFT_COMMAND} --eps 0.1 --no-secant", "no setting 'secant'"),
        (f"{CRAFT_COMMAND} --eps 0.1 stray", "stray"),
        (f"{CRAFT_COMMAND} --eps 0.1 --attack deepfool --target 1", "no setting 'target'"),
        (f"{CRAFT_COMMAND} --eps 0.1 --target 10", "target 10"),
        (f"{CRAFT_COMMAND} --eps 0.1 --optimizer adm", "adam"),
        (f"{CRAFT_COMMAND} --eps 0.1 --num-images 5000", "4,000"),
        (f"{CRAFT_COMMAND} --eps 0.1 --seed -1", "seed"),
        (f"{CRAFT_COMMAND} --eps 0.1 --process-id 1", "--coordinator"),
        ("craft --model lenat --data digits --eps 0.1 --out OUT", "lenet"),
        ("craft --model caffenet --data digits --eps 0.1 --out OUT", "imagenet-caffe-ref.mat"),
        ("craft --model weights.pth --data digits --eps 0.1 --out OUT", "is not a PyTorch"),
        ("craft --model no.module:make --data digits --eps 0.1 --out OUT", "ModuleNotFoundError"),
        ("craft --model lenet --data nowhere --eps 0.1 --out OUT", "nowhere"),
        ("craft --model lenet --data shuffled.npz --eps 0.1 --out OUT", "chance"),
        ("craft --model lenet --data digits --eps 0.1 --out v.npy", "is a file"),
        ("evaluate none.npz --model lenet --data digits", "none.npz"),
        ("evaluate v.npy --model lenet --data digits", "--scale 255"),
        ("evaluate v.npy --scale 255 --model lenet --data digits", "shape"),
        ("apply v.npy a/x.png weights.pth --scale 255 --patch --out OUT", "weights.pth"),
        ("apply v.npy a/x.png b/x.png --scale 255 --out OUT", "both"),
        ("report a", "no results"),
        ("report a --precent", "--precent"),
        ("sweep none.toml --out OUT", "none.toml"),
        ("crafted", "crafted"),
    ],
)
def test_command_with_invalid_input_prints_one_line_and_writes_nothing(
    cli, tmp_path, monkeypatch, digits, command, message
):
    monkeypatch.chdir(tmp_path)
    _, images, labels = digits
    np.save("v.npy", np.full((5, 5, 1), 10.0))
    np.savez("shuffled.npz", images=images[:50], labels=(labels[:50] + 1) % 10)
    (tmp_path / "weights.pth").write_text("not read")
    save_image(tmp_path / "a/x.png", images[0])
    save_image(tmp_path / "b/x.png", images[0])
    paths_before = set(tmp_path.rglob("*"))

    status, stdout, stderr = cli(*command.split())

    assert (status, stdout, stderr.count("\n")) == (2, "", 1), stderr
    assert message in stderr
    assert set(tmp_path.rglob("*")) == paths_before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{CRAFT_COMMAND} --eps 0.1 --norm l3", "l3"),
        (f"{CRAFT_COMMAND} --eps 0.1 --seed one", "--seed"),
        ("craft --eps 0.1 --out OUT", "--model"),
        ("--version", "--version"),
        ("", "craft"),
    ],
)
def test_command_with_flag_that_tyro_rejects_exits_with_status_2(
    cli, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = cli(*command.split())
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert not list(tmp_path.iterdir())


def test_top_level_help_lists_commands_without_importing_jax():
    pytest.importorskip("tyro")
    code = "import sys; from uapjax.cli import main\n"
    code += "try: main(['--help'])\nfinally: print('jax' in sys.modules)"
    stdout = wait_for_process(start_process("-c", code))
    assert "selftest" in stdout
    assert stdout.endswith("False\n")


def test_craft_help_lists_flags_of_all_builtin_attacks(cli):
    status, stdout, _ = cli("craft", "--help")
    assert status == 0
    for flag in ("--eps", "--gradients", "--max-passes", "--visits"):
        assert flag in stdout


def test_public_names_load_without_tyro():
    code = "import sys; sys.modules['tyro'] = sys.modules['docstring_parser'] = None\n"
    code += "from uapjax import *"
    wait_for_process(start_process("-c", code))


def test_command_disables_gpu_memory_preallocation(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    cli("report", tmp_path)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@pytest.mark.parametrize("flag", ["--gradients", "--trials", "--batch-size", "--tile", "--seed"])
def test_craft_with_huge_integer_reports_one_line(cli, tmp_path, flag):
    args = ["--model", "lenet", "--data", "digits", "--eps", 0.3, "--out", tmp_path]
    status, _, error = cli("craft", *args, flag, 99_999_999_999)
    assert status == 2
    assert "must be at most" in error.splitlines()[-1]
