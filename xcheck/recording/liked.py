"""What `--like EXP` hands on to a new experiment. Explicit options win."""

from collections.abc import Sequence

import numpy as np

from xcheck.datasets.hooks import HookSpec
from xcheck.datasets.sources import FrameSource
from xcheck.engine.replay import hooks_in, require_consent
from xcheck.formats.files import absolute, file_hash
from xcheck.recording.truths import Truths
from xcheck.records.errors import InputError, counted, some, warn
from xcheck.records.experiment import Experiment, ExperimentRef, HookRef, PathLike, Provenance
from xcheck.records.frames import FrameBatch
from xcheck.store.repo import Repo
from xcheck.tasks import task_judging


class Liked:
    """`hooks` are the explicit pre- and postprocessing. Without `like`, they are all that it holds."""

    def __init__(
        self,
        like: ExperimentRef | None,
        repo: PathLike | None,
        hooks: tuple[HookSpec | None, HookSpec | None],
        allow_code: bool,
    ) -> None:
        self.experiment: Experiment | None = None
        self.names: list[str] = []
        self.labels: dict[str, int] = {}
        self.truths = Truths()
        self.preprocess, self.postprocess = hooks
        if like is None:
            return
        with Repo(repo) as store:
            self.experiment = store.find(like)
            reader, made = store.reader(self.experiment), self.experiment.provenance
            self.names, self.labels = reader.names(), reader.labels_by_name()
            self.truths = Truths.stored(reader)
            inherited = [recorded for given, recorded in zip(hooks, (made.preprocess, made.postprocess)) if not given]
            require_consent(store, self.experiment, hooks_in(*inherited), allow_code)
        self.preprocess, self.postprocess = hooks[0] or made.preprocess, hooks[1] or made.postprocess
        for step, given in zip(("preprocess", "postprocess"), hooks):
            if not given:
                _warn_if_edited(self.experiment, step)
        if not hooks[0]:
            _warn_if_fed_otherwise(self.experiment)
        if not self.names:
            raise InputError(f"--like {self.experiment.label} holds no frames. Name an experiment that has some.")
        if self.experiment.status != "complete":
            warn(f"{self.experiment.label} is {self.experiment.status}, with only {counted(len(self.names), 'frame')}.")

    @property
    def provenance(self) -> Provenance:
        return self.experiment.provenance if self.experiment else Provenance()

    def is_decoded(self, batch: FrameBatch) -> bool:
        """Whether these outputs are what the experiment's postprocessing gives, and not what it takes."""
        shapes = [np.shape(frames[0]) for frames in batch.outputs.values()]
        return self.experiment is not None and task_judging(self.experiment).is_decoded(shapes, self.experiment)

    def data(self) -> str:
        assert self.experiment is not None
        recorded = self.provenance.data
        if recorded is None:
            raise InputError(f"{self.experiment.label} does not say where its inputs are. Name them with --data.")
        if not absolute(recorded).exists():
            raise InputError(
                f"The data of {self.experiment.label} is no longer at {recorded}. Name its place with --data."
            )
        return recorded

    def indices(self, source: FrameSource, is_own_data: bool) -> Sequence[int]:
        """Which of the source's frames to run, in order. Other data that lacks some of them is run whole."""
        if self.experiment is None:
            return range(len(source.names))
        by_name = {name: index for index, name in enumerate(source.names)}
        missing = [name for name in self.names if name not in by_name]
        if not missing:
            return [by_name[name] for name in self.names]
        problem = (
            f"{source.path} lacks {counted(len(missing), 'frame')} of {self.experiment.label}: {some(missing, 3)}."
        )
        if not is_own_data:
            raise InputError(f"{problem} Restore them, or name other data with --data.")
        warn(f"{problem} Its own frames are run instead.")
        return range(len(source.names))


def _warn_if_edited(experiment: Experiment, step: str) -> None:
    made = experiment.provenance
    hook, recorded = HookRef.parse(getattr(made, step)), made.hook_hashes.get(step)
    if hook and recorded and (path := absolute(hook.file)).is_file() and file_hash(path) != recorded:
        warn(
            f"{path} has changed since {experiment.label} was recorded, so its {step}ing may differ from this one's. "
            f"Restore the file, or run {experiment.label} again."
        )


def _warn_if_fed_otherwise(experiment: Experiment) -> None:
    from xcheck.datasets.choosing import is_fed_otherwise_now

    if is_fed_otherwise_now(experiment.provenance):
        warn(
            f"{experiment.label} was recorded by an older xcheck, in which --preprocess "
            f"{experiment.provenance.preprocess} gave its model other inputs than it does now. "
            f"Run {experiment.label} again before you compare with it."
        )
