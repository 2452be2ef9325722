import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import xcheck
from xcheck import samples
from xcheck.adapters.hosting import open_here
from xcheck.cli.main import invoke
from xcheck.samples.drawing import write_images

ROOT = Path(__file__).parents[1]

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, which the children that tests interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _forbid_skip(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def pytest_collection_modifyitems(items):
    for item in items:
        if "toolchain" in item.fixturenames:
            item.add_marker(pytest.mark.toolchain)
        item.add_marker(pytest.mark.filterwarnings("ignore::xcheck.records.errors.XcheckWarning"))


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    """Keeps the tests away from the user's own state, build cache and repo."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XCHECK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("XCHECK_REPO", raising=False)
        yield


@pytest.fixture(autouse=True)
def repo(tmp_path, monkeypatch):
    """Every test works in an empty folder, with its own repo as the default."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XCHECK_REPO", str(tmp_path / "xcheck.db"))
    return tmp_path / "xcheck.db"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not strict JSON"))


@pytest.fixture
def cli(capfd):
    """Runs a command line in this process and checks its exit status, unless `status` is None."""

    def run(*arguments, status=0):
        capfd.readouterr()
        outcome = Outcome(invoke([str(argument) for argument in arguments]), *capfd.readouterr())
        assert "a bug in xcheck" not in outcome.err, outcome.err
        assert status in (None, outcome.status), f"exit status {outcome.status}\n{outcome.out}\n{outcome.err}"
        return outcome

    return run


@pytest.fixture
def no_worker(monkeypatch):
    """Opens runtimes in this process, where a test can patch them."""

    def open_it(engine, **_):
        return open_here(engine.adapter.__module__, engine.adapter.__name__, engine.name, engine.model, engine.options)

    monkeypatch.setattr("xcheck.engine.engine.Engine.open", open_it)


@pytest.fixture
def store(tmp_path):
    """Imports an array whose first axis is frames: `store("a", values, task="tensor")`."""

    def save(name, values, **options):
        np.save(tmp_path / f"{name}.npy", np.asarray(values))
        return xcheck.import_results(tmp_path / f"{name}.npy", name=name, **options)

    return save


@pytest.fixture(scope="session")
def shared():
    """Real models, inputs and results, which may not be redistributed."""
    folder = Path(os.environ.get("XCHECK_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no test data at {folder}; name it with XCHECK_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def toolchain():
    """`toolchain("torch")` is that environment's interpreter; `toolchain("ssh", program="sshd")` is a program."""

    def find(name, program=None):
        python = ROOT / os.environ.get("XCHECK_TOOLCHAINS", ".toolchains") / name / "bin" / "python"
        found = shutil.which(program or python, path=f"{os.environ['PATH']}:/usr/sbin")
        if not found:
            pytest.skip(f"needs `scripts/toolchain {name}`")
        return Path(found)

    return find


@pytest.fixture(scope="session")
def drawings(tmp_path_factory):
    """120 images for the demo model, in class folders. They need `--preprocess unit`."""
    folder = tmp_path_factory.mktemp("drawings")
    write_images(folder, 120)
    return folder


@pytest.fixture(scope="session")
def models():
    """The demo model's files by name, such as `models["int8.tflite"]`."""
    return {name: samples.model_path(name) for name in samples.MODEL_NAMES}
