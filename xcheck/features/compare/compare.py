"""`compare`: a verdict on a port, with its evidence."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from xcheck.features.compare import options as compare_options
from xcheck.features.compare.baseline import baseline_yardstick
from xcheck.features.compare.calibration import stored_yardstick
from xcheck.features.compare.conclusion import conclude
from xcheck.features.compare.options import Picker, PolicySource
from xcheck.features.compare.result import Comparison
from xcheck.judging.pair import Pair
from xcheck.judging.verdict import Standard, rule
from xcheck.judging.yardstick import Yardstick
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, check_at_least
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike, Tags
from xcheck.records.options import as_list
from xcheck.store.repo import Repo
from xcheck.tasks.judge import MaskReader


def compare(
    a: ExperimentRef | None = None,
    b: ExperimentRef | None = None,
    *,
    tags: Tags = None,
    delta: float | None = None,
    top_k: int | None = None,
    tie: float | None = None,
    flag: str | Sequence[str] | None = None,
    common: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    steps: float | None = None,
    iou: float | None = None,
    min_score: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    task: str | None = None,
    outputs: str | Sequence[str] | None = None,
    pair: Mapping[str, str] | None = None,
    mask: str | None = None,
    calibrated: bool = False,
    baseline: ExperimentRef | None = None,
    policy: PolicySource | None = None,
    show: int | str = 20,
    data: PathLike | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
    pick: Picker | None = None,
) -> Comparison:
    """Judge the port `b` against the reference `a`. The arguments are the options of `xcheck compare`.

    `policy` is a file or a dictionary. `pick` chooses two of the experiments that carry `tags`.
    """
    given = dict(locals())
    rules = compare_options.load_policy(policy)
    criteria, shown = compare_options.criteria_from(given, rules), _shown(show)
    common = common or rules.settings.get("common", False)
    if not calibrated and baseline is None:
        calibrated, baseline = rules.settings.get("calibrated", False), rules.settings.get("baseline")
    if calibrated and baseline is not None:
        raise InputError("--calibrated and --baseline are two yardsticks. Choose one.")
    if [a is None, b is None] != [bool(as_list(tags))] * 2:
        raise InputError("Name two experiments (xcheck compare A B), or select them with --tags, but not both.")
    with Repo(repo) as store:
        reference, port = compare_options.choose_pair(store, a, b, as_list(tags), pick)
        unused = compare_options.unused_criteria(criteria, criteria.task or reference.task)
        masks = compare_options.mask_reader(store, reference, criteria.mask, data, allow_code)
        yardstick = _yardstick(store, reference, port, criteria, masks, baseline, calibrated, common)
        standard = Standard(rules, yardstick, tuple(name for name, value in given.items() if value not in (None, ())))
        results = []
        for repeat in range(port.repeats if port.unstable_frames else 1):
            joined = Pair.of(store.reader(reference), store.reader(port, repeat))
            measured = joined.measure(criteria, noise=standard.replaces_flags, mask=masks)
            ruling = rule(store, joined, measured, standard, masks)
            results.append(conclude(store, joined, measured, ruling, yardstick, unused, common, shown))
    worst = max(results, key=lambda r: (r.verdict == "fail", r.verdict != "pass", r.frames["flagged"]))
    return dataclasses.replace(worst, data=None if data is None else os.fspath(data))


def _shown(show: int | str) -> int | None:
    if show == "all":
        return None
    if isinstance(show, str) and not show.isdecimal():
        raise InputError(f"--show must be a number of frames or all, not {show!r}.")
    check_at_least("--show", int(show), 0)
    return int(show)


def _yardstick(
    store: Repo,
    reference: Experiment,
    port: Experiment,
    criteria: Criteria,
    mask: MaskReader | None,
    baseline: ExperimentRef | None,
    calibrated: bool,
    common: bool,
) -> Yardstick | None:
    if baseline is not None:
        accepted = Pair.of(store.reader(reference), store.reader(store.find(baseline)))
        return baseline_yardstick(store, accepted, port, criteria, mask, common=common)
    if calibrated:
        return stored_yardstick(store, reference, criteria)
    return None
