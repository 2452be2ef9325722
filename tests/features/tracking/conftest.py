import shutil

import pytest

from tests.features.tracking.nights import record_nights


@pytest.fixture(scope="package")
def _recorded_nights(models, drawings, tmp_path_factory):
    path = tmp_path_factory.mktemp("nights") / "xcheck.db"
    return path, record_nights(models, drawings, path)


@pytest.fixture
def nights(_recorded_nights, repo):
    """The ids of the series `port`, in this test's own repo."""
    shutil.copyfile(_recorded_nights[0], repo)
    return _recorded_nights[1]
