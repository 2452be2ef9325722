"""Reads an imported experiment back, and makes references to import against."""

import numpy as np

import xcheck
from xcheck.store.repo import Repo


def frames(experiment):
    with Repo() as store:
        reader = store.reader(store.find(experiment))
        return reader.batch(np.arange(len(reader)))


def only_output(experiment):
    (values,) = frames(experiment).outputs.values()
    return values


def probabilities(count=6, width=4):
    return np.random.default_rng(0).dirichlet(np.ones(width), count).astype(np.float32)


def names(count):
    return [f"img/{number}.jpg" for number in range(count)]


def reference(outputs, **settings):
    """Records `ref`, whose frames are img/0.jpg and so on, from the frames of each output."""
    outputs = outputs if isinstance(outputs, dict) else {"probs": outputs}
    with xcheck.record("ref", **settings) as recorder:
        for name, *values in zip(names(10_000), *outputs.values()):
            recorder.log(name, {key: value[None] for key, value in zip(outputs, values)})
    return recorder.experiment


def refused(cli, *arguments):
    """The message of an import that exits 2 and stores nothing."""
    before = len(xcheck.list())
    message = cli("import", *arguments, status=2).err
    assert len(xcheck.list()) == before
    return message
