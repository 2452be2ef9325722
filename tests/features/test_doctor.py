import sqlite3
from contextlib import closing

import numpy as np
import pytest

import xcheck
from xcheck.features.manage import doctor
from xcheck.features.manage.runtimes import RuntimeList


@pytest.fixture
def only_litert(monkeypatch):
    monkeypatch.setattr(doctor, "runtimes", lambda: RuntimeList(xcheck.runtimes("litert").runtimes))


def test_a_sound_repo_and_a_working_runtime(store, cli, only_litert):
    store("a", np.eye(3))
    result = cli("doctor", "--format", "json").json
    assert (result["ok"], result["experiments"], result["runtimes"][0]["status"]) == (True, 1, "works")


def test_damage_in_outputs_that_no_comparison_reads_is_found_and_can_be_removed(store, cli, repo, only_litert):
    broken, _ = store("broken", np.eye(3)), store("sound", np.eye(3))
    with closing(sqlite3.connect(repo)) as connection, connection:
        connection.execute("UPDATE output_chunks SET data = zeroblob(72) WHERE experiment_id = ?", (broken.id,))
    assert "Next: xcheck rm broken\n" in cli("doctor", status=2).out
    cli("rm", "broken")
    assert "is sound" in cli("doctor").out
