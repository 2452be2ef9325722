"""`import`: another tool's results, into a new experiment."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from xcheck import registry
from xcheck.datasets.hooks import HookSpec
from xcheck.datasets.labels import FrameFinder, LabelFile
from xcheck.formats.files import existing
from xcheck.importers.base import ImportContext, Importer
from xcheck.importers.conform import COMMON_OPTIONS, output_specs
from xcheck.records.errors import InputError, warn
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike, Provenance, Tags
from xcheck.records.frames import FrameBatch, Progress
from xcheck.records.options import as_list, parse_options
from xcheck.records.tensors import TensorSpec
from xcheck.store.repo import Repo
from xcheck.workflows.filing import Filing, class_count
from xcheck.workflows.liked import Liked
from xcheck.workflows.pipeline import stack_frames
from xcheck.workflows.postprocess import NONE, Postprocess
from xcheck.workflows.recording import Recording


def import_results(
    path: PathLike,
    *,
    from_format: str | None = None,
    like: ExperimentRef | None = None,
    labels: PathLike | None = None,
    classes: PathLike | None = None,
    options: Mapping[str, object] | None = None,
    task: str | None = None,
    postprocess: HookSpec | None = None,
    scores: str = "auto",
    class_offset: int | None = None,
    name: str | None = None,
    replace: bool = False,
    tags: Tags = None,
    top_k: int = 5,
    keep: str = "full",
    attach: ExperimentRef | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
    progress: Progress | None = None,
) -> Experiment:
    """Store results that were computed elsewhere. The arguments are the options of `xcheck import`."""
    filing = Filing(name, replace, tags, task, scores, class_offset, classes, top_k, keep)
    source = existing(path, "The file or folder")
    format_name = from_format or _detect(source)
    kind: type[Importer] = registry.load("importer", format_name)
    if not issubclass(kind, Importer):
        from xcheck.workflows.import_profile import import_profile

        return import_profile(
            kind,
            source,
            format_name=format_name,
            options=options,
            attach=attach,
            name=name,
            replace=replace,
            tags=tags,
            repo=repo,
        )
    settings = parse_options((*kind.options, *COMMON_OPTIONS), options, f"The importer {format_name}")
    liked = Liked(like, repo, (NONE, postprocess), allow_code)
    filing = dataclasses.replace(filing, like=liked.experiment)
    label_file = LabelFile.read(existing(labels, "--labels")) if labels is not None else None
    context = _context(liked, label_file, filing)
    importer = kind(source, settings, context)
    raw_batches = importer.batches()
    first = next((batch for batch in raw_batches if len(batch)), None)
    if first is None:
        raise InputError(f"{path} holds no frames. Check that the tool finished and wrote its results.")
    specs = output_specs(first, importer.specs, settings, liked.experiment)
    step = Postprocess.load(liked.postprocess) if first.outputs else None
    first = _postprocessed(first, step, specs)
    provenance = Provenance(
        options={key: value for key, value in settings.items() if value is not None},
        raw_outputs=tuple(specs.values()) if step else (),
        data=liked.provenance.data,
        labels=str(label_file.path) if label_file else None,
        postprocess=step.hook.spec if step else None,
        hook_hashes={"postprocess": step.hook.digest} if step else {},
        imported_from=str(source),
        import_format=format_name,
    )
    filing = dataclasses.replace(filing, tags=[*as_list(tags), *importer.tags])
    experiment = filing.new_experiment(provenance, first)
    label_of = _labeler(label_file, liked, experiment, class_count(filing, experiment, first))
    expects_classes = bool(label_file or liked.labels or first.labels)
    batches = itertools.chain([first], (_postprocessed(batch, step, specs) for batch in raw_batches))
    with Repo(repo, create=True) as store:
        declared = () if step else specs.values()
        with Recording(
            store, filing, experiment, specs=declared, expects_classes=expects_classes, all_or_nothing=True
        ) as recording:
            done = 0
            for batch in batches:
                given = [label_of(frame) for frame in batch.names]
                merged = [own if label is None else label for label, own in zip(given, batch.labels or given)]
                recording.add(dataclasses.replace(batch, labels=merged))
                done += len(batch)
                if progress:
                    progress(done, None)
            recording.amend(dataclasses.replace(recording.experiment.provenance, details=importer.details))
    if context.names is not None and done < len(context.names):
        warn(f"{source.name} holds {done:,} of the {len(context.names):,} frames that {context.names_from} names.")
    return recording.experiment


def _detect(path: Path) -> str:
    for name, importer in registry.load_all("importer").items():
        if importer.detect(path):
            return name
    raise InputError(f"The format of {path} is unknown. Name it with --from: {', '.join(registry.names('importer'))}.")


def _context(liked: Liked, label_file: LabelFile | None, filing: Filing) -> ImportContext:
    if liked.experiment:
        return ImportContext(liked.experiment, liked.names, f"--like {liked.experiment.label}", filing.chosen_task)
    if label_file:
        names = label_file.frames or [str(number) for number in range(len(label_file.entries))]
        return ImportContext(None, names, str(label_file.path), filing.chosen_task)
    return ImportContext(task=filing.chosen_task)


def _labeler(
    label_file: LabelFile | None, liked: Liked, experiment: Experiment, count: int | None
) -> Callable[[str], int | None]:
    if label_file is None:
        return liked.labels.get
    frames = liked.names or label_file.frames or [str(number) for number in range(len(label_file.entries))]
    entries = label_file.match(frames, "--like", allow_unknown=True)
    labels, finder = label_file.resolve(entries, experiment.class_names, count), FrameFinder(frames)
    return lambda frame: labels[frame] if frame in labels else labels.get(finder.find(frame) or "")


def _postprocessed(batch: FrameBatch, step: Postprocess | None, specs: Mapping[str, TensorSpec]) -> FrameBatch:
    if step is None or not len(batch):
        return batch
    frames = [
        step({output: np.asarray(values[row]) for output, values in batch.outputs.items()}, specs, frame)
        for row, frame in enumerate(batch.names)
    ]
    return dataclasses.replace(batch, outputs=stack_frames(frames, batch.names))
