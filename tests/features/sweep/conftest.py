import pytest

from tests.features.sweep.support import make_project


@pytest.fixture
def project(tmp_path):
    """`project(text)` writes an experiment file beside the demo's models, away from the current folder."""
    return make_project(tmp_path / "my project")
