"""`bundle`: a comparison and all that it rests on, in one zip for someone else."""

import dataclasses
import inspect
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xcheck
from xcheck.features.compare.differences import differences
from xcheck.features.compare.result import Comparison
from xcheck.features.compare.view import summary
from xcheck.features.illustrate.page import illustrate, page
from xcheck.features.share import bundle_files
from xcheck.features.share.bundle_files import POLICY, BundleEntry, policy_text, reproducing_commands, write_records
from xcheck.features.share.overwriting import check_output
from xcheck.features.share.redaction import Redactor
from xcheck.features.verify.result import Verification
from xcheck.features.verify.verify import verdict_function
from xcheck.features.verify.view import answer
from xcheck.formats.bundle_file import RECORDS, BundleWriter, PackedFile
from xcheck.formats.files import absolute, replacing
from xcheck.judging.policy import load_policy
from xcheck.records.errors import InputError, ToolError, counted, some
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike
from xcheck.records.plain import to_plain
from xcheck.records.result import Result, Verdict
from xcheck.reports import text
from xcheck.reports.document import Bullets, Commands, Document, Headline, Paragraph, Table
from xcheck.reports.html import whole_file
from xcheck.reports.words import MISSING
from xcheck.store.repo import Repo
from xcheck.tasks.task import flag_of

_CONTENTS = (
    "report.html opens in any browser, offline.",
    "frames/ has a folder for each of the worst frames: frame.json, the input if it was shared, and the outputs of the "
    "reference (expected) and of the port (actual) as NumPy files in their own type.",
    "manifest.json has each output's scale and zero point, and each file's checksum.",
)


@dataclass(frozen=True)
class Bundle(Result):
    path: str
    bytes: int
    verdict: Verdict
    experiments: tuple[str, ...]  # the reference, the port, and any baseline
    frames: tuple[str, ...]  # those that have files of their own
    files: tuple[PackedFile, ...]
    left_out: tuple[str, ...]
    commands: tuple[str, ...]  # that reproduce the verdict

    def to_rows(self) -> list[dict[str, Any]]:
        return list(self.to_dict()["files"])


def bundle(
    a: ExperimentRef,
    b: ExperimentRef,
    *,
    output: PathLike,
    show: int | str = 20,
    inputs: bool = True,
    with_model: bool = False,
    verify: bool = False,
    data: PathLike | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
    **criteria: Any,
) -> Bundle:
    """Pack the comparison of the port `b` with the reference `a`. The arguments are the options of `xcheck bundle`.

    `criteria` are those arguments of `compare` that decide a verdict, such as `delta`, `baseline` and `policy`; or,
    with `verify`, those of `verify`.
    """
    if Path(output).suffix.lower() != ".zip":
        raise InputError(f"--output {output} does not end in .zip. A bundle is a zip, so name it FILE.zip.")
    check_output(output, {"a": a, "b": b, "data": data, "repo": repo, **criteria})
    verify = verify or load_policy(criteria.get("policy")).settings.get("verify", False)
    criteria = _of_the_command(criteria, verify)
    with replacing(output) as scratch, tempfile.TemporaryDirectory(prefix="xcheck-") as folder, Repo(repo) as store:
        a, b = store.find(a), store.find(b)
        result = verdict_function(verify)(
            a, b, show=show, data=data, allow_code=allow_code, repo=store.path, **criteria
        )
        packing = _Packing(store, result, criteria, Path(folder).resolve(), Path(output).name)
        with zipfile.ZipFile(scratch, "w") as archive:
            writer = BundleWriter(archive)
            for entry in packing.entries(inputs=inputs, with_model=with_model):
                writer.add(*entry)
            writer.finish(packing.facts())
        size = scratch.stat().st_size
    return Bundle(
        path=str(output),
        bytes=size,
        verdict=result.verdict,
        experiments=tuple(experiment.label for experiment in packing.experiments),
        frames=tuple(frame.frame for frame in result.flagged),
        files=tuple(writer.files),
        left_out=tuple(packing.left_out),
        commands=tuple(packing.commands),
    )


def _of_the_command(criteria: dict[str, Any], is_verified: bool) -> dict[str, Any]:
    given = {key: value for key, value in criteria.items() if value is not False and value not in (None, (), {})}
    of_verify = inspect.signature(xcheck.verify).parameters.keys() - {"top_k"}
    for key in sorted(given.keys() - of_verify if is_verified else given.keys() & {"precision", "max_loss"}):
        raise InputError(f"{flag_of(key)} has no effect with{'' if is_verified else 'out'} --verify. Drop it.")
    return given


class _Packing:
    def __init__(self, store: Repo, result: Comparison, criteria: dict[str, Any], folder: Path, name: str) -> None:
        self._store, self._result, self._folder, self._policy = store, result, folder, criteria.get("policy")
        settings = {} if criteria.get("calibrated") else load_policy(self._policy).settings
        named = criteria.get("baseline") or settings.get("baseline")
        baseline = None if named is None else store.find(named)
        self.experiments = list({side.id: side for side in (result.a, result.b, baseline) if side}.values())
        frames = (frame for side in self.experiments for frame in store.reader(side).names())
        places = (store.path, store.path.parent, result.data, self._policy)
        paths = [str(absolute(path)) for path in places if isinstance(path, str | Path)]
        self._redact = Redactor(self.experiments, frames, paths)
        self._options = criteria | {"baseline": baseline and baseline.label, "policy": self._policy and POLICY}
        needs_data = {"data": "DATA"} if result.criteria.mask else {}
        self.commands = reproducing_commands(name, result, self._options | needs_data)
        self.left_out = ["Local paths, user and host names, command lines, error logs and options that may be secret."]
        self.left_out.append("Metadata, notes, git commits and saved verdicts.")
        if needs_data:
            self.left_out.append("The data that --mask reads. The recipient needs it, and names it as DATA.")
        self._shared: list[Experiment] = []  # as the bundle's repo has them

    def entries(self, *, inputs: bool, with_model: bool) -> Iterator[BundleEntry]:
        store, result, redact = self._store, self._result, self._redact
        models = self._models() if with_model else {}
        if not with_model:
            self.left_out.append("The models. --with-model packs them.")
        records = self._folder / RECORDS
        write_records(store, self.experiments, redact, {key: place for key, (place, _) in models.items()}, records)
        policy = policy_text(self._policy, redact).encode(errors="replace") if self._policy else b""
        shown = self._as_received(records, policy)
        yield BundleEntry("report.html", "report", whole_file(page(illustrate(shown, inputs=inputs)), redact).encode())
        yield BundleEntry(RECORDS, "records", records)
        if self._policy:
            yield BundleEntry(POLICY, "policy", policy)
        yield from bundle_files.output_entries(store, result, redact)
        if inputs:
            yield from bundle_files.input_entries(store, result, redact, self.left_out)
        else:
            self.left_out.append("The inputs, and their thumbnails.")
        yield from (entry for _, entries in models.values() for entry in entries)
        yield BundleEntry("README.txt", "guide", f"{redact(text.render(self._guide(shown)))}\n".encode())

    def facts(self) -> dict[str, Any]:
        result = self._result
        experiments = [
            {"id": side.id, "name": side.name, "versions": _versions(side), "outputs": to_plain(side.outputs)}
            for side in self._shared
        ]
        facts = {
            "xcheck": xcheck.__version__,
            "verdict": result.verdict,
            "reasons": self._redact.values(result.reasons),
        }
        return facts | {"frames": result.frames, "commands": self.commands, "experiments": experiments}

    def _models(self) -> dict[str, tuple[str, list[BundleEntry]]]:
        """By experiment id. A model that both sides ran is packed once."""
        found: dict[str, tuple[str, list[BundleEntry]]] = {}
        places: dict[str | None, str] = {}
        for side, role in ((self._result.a, "reference"), (self._result.b, "port")):
            digest = side.provenance.model_hash
            if side.provenance.model is None:
                self.left_out.append(f"The model of {side.label}, which was imported without one.")
            elif digest in places:
                found.setdefault(side.id, (places[digest], []))
            else:
                found[side.id] = bundle_files.model_entries(side, f"models/{role}")
                places[digest] = found[side.id][0]
        return found

    def _as_received(self, records: Path, policy: bytes) -> Comparison:
        """Judges the bundle's own repo, and gives the comparison with the settings as that repo tells them."""
        result = self._result
        with Repo(records) as received:
            self._shared = [received.find(side) for side in self.experiments]
            settings = differences(received.find(result.a), received.find(result.b))
        if not result.criteria.mask:  # which takes data that the bundle lacks
            (self._folder / POLICY).write_bytes(policy)
            options: dict[str, Any] = self._options | {"policy": self._folder / POLICY if self._policy else None}
            copy = shutil.copyfile(records, self._folder / "received.db")  # verify writes
            again = verdict_function(isinstance(result, Verification))(result.a, result.b, show=0, repo=copy, **options)
            if (again.verdict, again.frames) != (result.verdict, result.frames):
                raise ToolError(
                    f"The bundle would give {again.verdict} where this repo gives {result.verdict}, or other counts, "
                    "so it was not written. If a run is still going, wait for it to end."
                )
        return dataclasses.replace(result, differences=settings, next_steps=tuple(self.commands))

    def _guide(self, shown: Comparison) -> Document:
        return [
            Paragraph(
                f"The port {shown.b.label} against the reference {shown.a.label}, by xcheck {xcheck.__version__}."
            ),
            *(answer(shown) if isinstance(shown, Verification) else summary(shown)),
            _version_table(self._shared),
            Commands(self.commands, "To reproduce the verdict, in an empty folder that holds the zip"),
            Bullets(_CONTENTS, "Contents"),
        ]


def _versions(experiment: Experiment) -> dict[str, str | None]:
    made = experiment.provenance
    return {
        "runtime": f"{made.runtime} {made.runtime_version or ''}".strip(),
        "xcheck": made.xcheck_version,
        "platform": made.platform,
        "cpu": made.cpu,
        "model sha256": made.model_hash,
    }


def _version_table(experiments: Sequence[Experiment]) -> Table:
    rows = [(side.label, key, value or MISSING) for side in experiments for key, value in _versions(side).items()]
    return Table(("", "", ""), rows, "Versions")


def document(bundle: Bundle) -> Document:
    frames = counted(len(bundle.frames), "frame")
    has_inputs = any(file.kind == "input" for file in bundle.files)
    about = {
        "report": "the comparison, with thumbnails" if has_inputs else "the comparison",
        "records": f"every frame's name, label and outputs in {some(bundle.experiments)}",
        "policy": "the gates and waivers",
        "input": f"the inputs of the worst {frames}",
        "output": f"expected and actual outputs of the worst {frames}",
        "model": "the models, as they are",
        "guide": "versions, commands and checksums",
    }
    groups = {kind: [file for file in bundle.files if file.kind == kind] for kind in about}
    rows = [(_names(files), _size(sum(f.bytes for f in files)), about[kind]) for kind, files in groups.items() if files]
    return [
        Headline(f"Packed {bundle.path} ({_size(bundle.bytes)}), whose verdict is {bundle.verdict}"),
        Table(("packed", "size", "what"), rows, right_aligned=(1,)),
        Bullets(bundle.left_out, "Left out"),
        Commands(bundle.commands, "To reproduce the verdict elsewhere"),
    ]


def _names(files: list[PackedFile]) -> str | tuple[str, ...]:
    if files[0].name.startswith("frames/"):
        return f"frames/ ({counted(len(files), 'file')})"
    names = tuple(file.name for file in files[:6])
    return (*names, f"... {len(files) - 6:,} more") if len(files) > 6 else names


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
