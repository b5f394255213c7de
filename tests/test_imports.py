import importlib

import pytest

import uapjax

MODULE_NAMES = "adversaries estimators losses presets schedules tiles transforms views"


@pytest.mark.parametrize("name", MODULE_NAMES.split())
def test_documented_module_is_importable_by_its_public_name(name):
    assert importlib.import_module(f"uapjax.{name}") is getattr(uapjax, name)


@pytest.mark.parametrize("name", ["fit", "unknown"])
def test_import_of_name_that_is_no_module_fails(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"uapjax.{name}")
