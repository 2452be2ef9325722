"""The part of a bundle that reproduces its verdict: a repo of its own, the policy, and the options of `compare`."""

import datetime
import fnmatch
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xcheck.formats.files import existing
from xcheck.formats.toml import read_toml
from xcheck.records.errors import quietly
from xcheck.records.experiment import Experiment
from xcheck.records.options import as_list
from xcheck.store.merge import copy_experiments
from xcheck.store.repo import Repo
from xcheck.store.rewrite import rewrite_experiment, write_afresh
from xcheck.workflows.comparing.compare_options import PolicySource
from xcheck.workflows.sharing.redaction import Redactor
from xcheck.workflows.sharing.secrets import LEFT_OUT

POLICY = "policy.toml"
_DOCUMENTS = ("calibration", "profile")  # a verdict can rest on these; others are a sweep's bookkeeping


def write_records(
    store: Repo, experiments: Sequence[Experiment], redact: Redactor, models: Mapping[str, str], target: Path
) -> None:
    """`models` has, by experiment id, where its model lies in the bundle."""
    draft = target.with_name(f"draft-{target.name}")
    with quietly(), Repo(draft, create=True) as copy:
        copy_experiments(store, copy, experiments)
        for original in experiments:
            documents = {kind: body for kind in _DOCUMENTS if (body := store.attachment(original, kind))}
            for body in documents.values():
                body["imported_from"] = None
                for configuration in body.get("configurations", ()):
                    configuration["skipped"] = configuration.get("skipped") and LEFT_OUT  # a runtime's message
            experiment = redact.experiment(copy.find(original), copy.path.parent, models.get(original.id))
            rewrite_experiment(copy, experiment, redact.values(documents), redact.frame_names)
        write_afresh(copy, str(target))
    draft.unlink()


def policy_text(policy: PolicySource, redact: Redactor) -> str:
    """Written anew, without its comments, and with waivers that follow frames whose names have changed."""
    table = policy if isinstance(policy, Mapping) else read_toml(existing(policy, "--policy"))

    def spell(value: Any, key: str = "") -> str:
        if key.lower() in ("frame", "frames"):
            value = _waived_frames(value if isinstance(value, list | tuple) else [value], redact)
        if isinstance(value, Mapping):
            return f"{{ {', '.join(f'{_quoted(name)} = {spell(item, name)}' for name, item in value.items())} }}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        if isinstance(value, bool | int | float | datetime.date):
            return value.isoformat() if isinstance(value, datetime.date) else str(value).lower()
        return _quoted(redact(str(value)))

    return "".join(f"{_quoted(key)} = {spell(value, key)}\n" for key, value in table.items())


def _waived_frames(patterns: Sequence[object], redact: Redactor) -> list[str]:
    """A pattern with a path in it gives way to the frames that it matches: cut short, it would match others too."""
    texts, renamed = [str(pattern) for pattern in patterns], redact.frame_names
    matched = [name for text in texts for name in ([text] if text in renamed else fnmatch.filter(renamed, text))]
    return [*(text for text in texts if redact(text) == text), *(renamed[name] for name in matched)] or [LEFT_OUT]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def reproducing_commands(bundle: str, a: Experiment, b: Experiment, options: Mapping[str, Any]) -> list[str]:
    """`options` are those of `compare`, as the bundle's recipient gives them."""
    bundle = f"./{bundle}" if bundle.startswith("-") else bundle
    names = [side.id if side.label.startswith("-") else side.label for side in (a, b)]
    commands = [["unzip", bundle, POLICY]] * bool(options.get("policy"))
    commands += [["xcheck", "merge", bundle], ["xcheck", "compare", *names, *_flags(options)]]
    return [shlex.join(command) for command in commands]


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if isinstance(value, Mapping):
            yield from (word for pair in value.items() for word in (flag, "=".join(pair)))
        elif isinstance(value, bool):
            yield from [flag] * value
        elif value is not None and (
            text := ",".join(as_list(value)) if isinstance(value, list | tuple) else str(value)
        ):
            yield from (flag, text)
