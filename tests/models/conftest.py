import os

import pytest


@pytest.fixture(scope="session")
def include_large_models():
    """Whether to also test the large models, and to use all images."""
    return os.environ.get("UAPJAX_TEST_HUB") == "all"


@pytest.fixture
def require_large_models(include_large_models):
    if not include_large_models:
        pytest.skip("large model: set UAPJAX_TEST_HUB=all")


@pytest.fixture
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
