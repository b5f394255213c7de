"""Compile every attack for an H100 with XLA's CUDA compiler. No GPU is needed."""

import importlib.util
import json
import runpy
from unittest import mock

import jax
import pytest
from flax import nnx

import uapjax
from tests.backend.test_bfloat16 import SHAPE, ResNet
from tests.helpers import ROOT, start_process, wait_for_process
from uapjax.attacks import presets

SCRIPT = ROOT / "scripts/compile_for_h100.py"


def make_resnet():
    return uapjax.Classifier.from_nnx(ResNet(nnx.Rngs(0)), SHAPE)


def compile_programs(*args):
    if importlib.util.find_spec("jax_cuda13_plugin") is None or jax.__version_info__ < (0, 12):
        pytest.skip("needs the cuda extra, for jax 0.12 or later")
    lines = wait_for_process(start_process(SCRIPT, *args), timeout=500).splitlines()
    return {row["program"]: row for row in map(json.loads, lines)}


def test_every_attack_compiles_in_its_precision():
    programs = compile_programs("attacks", f"{__name__}:make_resnet")
    assert {*presets.BY_NAME, "noise, 10 restarts"} <= programs.keys()
    float32_programs = {name for name, row in programs.items() if not row["has_bfloat16"]}
    preset_names = {name for name, make in presets.BY_NAME.items() if not isinstance(make, type)}
    assert float32_programs == {*preset_names, "evaluate"}


def test_count_bytes_ignores_layouts_and_workspaces():
    with mock.patch.dict("os.environ"):
        count_bytes = runpy.run_path(SCRIPT)["count_bytes"]
    assert count_bytes("bf16[2,3]{1,0}") == 12
    assert count_bytes("(f32[4,2]{1,0}, pred[5,1]{1,0}, s32[], u8[4096]{0})") == 41
