"""`import` of per-op timings: as an experiment without frames, or attached to one."""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path

from xcheck.importers.profiles.base import ProfileImporter
from xcheck.numerics.timings import Tree, summarized
from xcheck.recording.filing import Filing
from xcheck.recording.provenance import with_working_tree
from xcheck.records.errors import InputError, counted, note
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike, Provenance
from xcheck.records.frames import FrameBatch
from xcheck.records.options import as_list, parse_options, without_defaults
from xcheck.records.plain import to_plain
from xcheck.records.timing import DOCUMENT_KIND, OpSamples, Profile
from xcheck.store.connection import STORE_ERRORS
from xcheck.store.repo import Repo


def import_profile(
    kind: type[ProfileImporter],
    path: Path,
    filing: Filing,
    *,
    format_name: str,
    options: Mapping[str, object] | None = None,
    attach: ExperimentRef | None = None,
    repo: PathLike | None = None,
) -> Experiment:
    """The file is read and checked whole before the repo is touched."""
    if attach is not None and filing.name is not None:
        raise InputError("--attach adds the profile to an experiment that has a name already. Drop --name or --attach.")
    settings = parse_options(kind.options, options, f"The importer {format_name}")
    profile = _read(kind(path, settings), format_name)
    with Repo(repo, write=True, create=attach is None) as store:
        if attach is None:
            given = without_defaults(kind.options, settings)
            provenance = Provenance(options=given, imported_from=str(path), import_format=format_name)
            experiment = _store_new(store, filing, with_working_tree(provenance), profile)
        else:
            experiment = _attach(store, store.find(attach), filing, profile)
    ops = counted(len(Tree(profile.events).ops), "op")
    what = "estimates for" if profile.estimated else "timings of"
    note(f"Stored the {what} {ops}. Next: xcheck profile {shlex.quote(experiment.label)}")
    return experiment


def _read(importer: ProfileImporter, format_name: str) -> Profile:
    skip = importer.settings.get("skip") or 0
    events = summarized([_without_warmup(event, skip) for event in importer.events()], importer.path)
    ops = Tree(events).ops
    is_only_a_total = len(ops) == 1 and not (ops[0].parent or ops[0].op_types or ops[0].backend)
    if not ops or is_only_a_total:
        raise InputError(f"{importer.path} holds no per-op timings. Check that the tool ran with op profiling on.")
    return Profile(
        source=format_name,
        events=events,
        latency=summarized([importer.latency], importer.path)[0] if importer.latency else None,
        imported_from=importer.path.name,
        accelerator_requested=importer.accelerator_requested,
        notes=tuple(importer.notes),
        estimated=importer.estimated,
        omits_cpu_ops=importer.omits_cpu_ops,
    )


def _without_warmup(event: OpSamples, skip: int) -> OpSamples:
    if not skip or event.phase != "execute" or (event.detail and len(event.samples) <= skip):
        return event
    if len(event.samples) <= skip:
        raise InputError(f"-o skip={skip} leaves none of the {counted(len(event.samples), 'inference')}. Lower it.")
    return dataclasses.replace(event, samples=event.samples[skip:])


def _attach(store: Repo, experiment: Experiment, filing: Filing, profile: Profile) -> Experiment:
    if not filing.replace and store.attachment(experiment, DOCUMENT_KIND) is not None:
        raise InputError(f"{experiment.label} has a profile already. Add --replace, or drop --attach to keep both.")
    store.attach(experiment, DOCUMENT_KIND, to_plain(profile))
    store.retag(experiment, as_list(filing.tags), ())
    store.annotate(experiment, filing.metadata, filing.notes)
    return store.find(experiment)


def _store_new(store: Repo, filing: Filing, provenance: Provenance, profile: Profile) -> Experiment:
    experiment, writer = filing.new_experiment(provenance, FrameBatch([])), store.writer()
    writer.begin(experiment, replaces=filing.name if filing.replace else None, pending=True)
    try:
        store.attach(experiment, DOCUMENT_KIND, to_plain(profile))
        writer.end(dataclasses.replace(experiment, status="complete"))
    except BaseException:
        with contextlib.suppress(*STORE_ERRORS):
            store.remove([experiment])
        raise
    return store.find(experiment)
