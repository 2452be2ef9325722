"""Two experiments of a repo as a pair. Nothing that runs a model is loaded unless `--mask` needs their inputs."""

import numpy as np

from xcheck.judging.pair import Pair
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.experiment import Experiment, PathLike
from xcheck.store.repo import Repo
from xcheck.tasks.judge import MaskReader


def stored_pair(
    repo: Repo,
    a: Experiment,
    b: Experiment,
    criteria: Criteria,
    *,
    data: PathLike | None = None,
    allow_code: bool = False,
    by_number: bool = False,
) -> Pair:
    mask = _mask_reader(repo, a, criteria.mask, data, allow_code) if criteria.mask else None
    return Pair.align(repo.reader(a), repo.reader(b), criteria, mask, by_number=by_number)


def _mask_reader(repo: Repo, experiment: Experiment, name: str, data: PathLike | None, allow_code: bool) -> MaskReader:
    """Inputs are not stored, so `--mask` is read from the reference's data again."""
    from xcheck.engine.replay import recorded_inputs

    inputs = recorded_inputs(repo, experiment, data=data, allow_code=allow_code)
    names = [spec.name for spec in inputs.feeder.specs]
    if name not in names:
        raise InputError(
            f"--mask {name} is no input of {experiment.label}.{did_you_mean(name, names)} It has: {', '.join(names)}."
        )
    return lambda positions: [np.asarray(inputs.feeds(position)[name]) for position in positions.tolist()]
