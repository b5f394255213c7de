"""Importing users' files, and isolating the modules that they import."""

import dataclasses
import os
import sys
import typing

import numpy as np
import pytest

from tests.models.test_names import write_file
from uapjax import load_model
from uapjax.models.user_code import import_object

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

# Each logit is SCALE**2 / 2 on IMAGES.
FACTORY_SOURCE = """
import numpy as np, uapjax
import net

def compute_logits(weights, x):
    from net import SCALE  # runs only when the model is traced
    return SCALE * x.reshape(len(x), -1) @ weights

def make():
    return uapjax.Classifier.from_function(compute_logits, np.eye(2) * net.SCALE, (1, 2, 1))
"""
IMAGES = np.full((3, 1, 2, 1), 0.5, np.float32)


def write_factory(directory, scale):
    """Write a factory and the sibling module that it imports, and return the model name."""
    write_file(f"{directory}/model.py", FACTORY_SOURCE)
    write_file(f"{directory}/net.py", f"SCALE = {scale}")
    return f"{directory}/model.py:make"


def test_factories_with_equally_named_siblings_are_isolated(monkeypatch):
    monkeypatch.setitem(sys.modules, "net", typing)  # the caller's own module of that name
    first_model = load_model(write_factory("a", 2))
    second_model = load_model(write_factory("b+c@d", 3))
    assert (first_model(IMAGES) == 2).all()
    assert (second_model(IMAGES) == 4.5).all()
    assert (load_model("a/model.py:make+b+c@d/model.py:make")(IMAGES) == 3.25).all()
    assert sys.modules["net"] is typing


def test_factory_that_extends_sys_path_is_isolated():
    original_sys_path = list(sys.path)
    models = []
    for directory, scale in (("a", 2), ("b", 4)):
        write_file(f"{directory}/src/net.py", f"SCALE = {scale}")
        source = f"import sys; sys.path.append('{directory}/src'){FACTORY_SOURCE}"
        write_file(f"{directory}/run/model.py", source)
        models.append(load_model(f"{directory}/run/model.py:make"))
    assert [model(IMAGES)[0, 0] for model in models] == [2, 8]
    assert sys.path == original_sys_path


def test_edit_with_unchanged_modification_time_is_loaded():
    for scale in (2, 4):
        name = write_factory("a", scale)
        os.utime("a/net.py", (0, 0))
        assert (load_model(name)(IMAGES) == scale**2 / 2).all()


def test_user_file_supports_dataclasses_packages_and_type_hints():
    header = "from __future__ import annotations\nfrom dataclasses import dataclass\n"
    write_file(
        "user/parts/base.py", f"{header}Size = int\n@dataclass\nclass Base:\n  size: Size = 1"
    )
    write_file("user/numpy/data.txt")  # must not shadow the library
    write_file("user/sibling.py")
    write_file(
        "user/my-attack.v2.py",
        f"{header}import importlib, numpy, parts.base\nimportlib.import_module('sibling')\n"
        "@dataclass\nclass Attack(parts.base.Base):\n  mask: numpy.ndarray | None = None",
    )
    with import_object("user/my-attack.v2.py:Attack") as attack_class:
        pass
    assert typing.get_type_hints(attack_class) == {"size": int, "mask": np.ndarray | None}
    assert dataclasses.asdict(attack_class(2)) == {"size": 2, "mask": None}
    assert not {"sibling", "parts"} & set(sys.modules)
