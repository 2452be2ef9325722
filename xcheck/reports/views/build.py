"""A build: where the result is, then what each stage did."""

import dataclasses
import shlex
from typing import Any

from xcheck.records.build import Build, BuiltStage
from xcheck.records.errors import counted, some
from xcheck.reports.document import Bullets, Commands, Document, Headline, Table
from xcheck.reports.words import MISSING, number, percent, shorten
from xcheck.workflows.sharing import secrets


def without_secrets(build: Build) -> Build:
    found, stages = secrets.Secrets(), []
    for stage in build.stages:
        options = found.options(secrets.declared_by("stage", stage.stage), stage.options)
        facts, warnings = found.facts(stage.facts), tuple(map(found.text, stage.warnings))
        stages.append(dataclasses.replace(stage, options=options, facts=facts, warnings=warnings))
    return dataclasses.replace(build, stages=tuple(stages), reasons=tuple(map(found.text, build.reasons)))


def document(build: Build) -> Document:
    rows = [
        (stage.stage, _time(stage), _size(stage.bytes), (stage.tool_version, *_facts(stage))) for stage in build.stages
    ]
    model = [("model", build.model)] if build.verdict else []
    return [
        _headline(build),
        Bullets(build.reasons),
        _checks(build),
        Table(("stage", "time", "size", "details"), rows, right_aligned=(1, 2)),
        Table(("", ""), [*model, *([("side files", build.files[1:])] if build.files[1:] else [])]),
        Commands([shlex.join(["xcheck", "run", build.model, *build.run_arguments])]),
    ]


def _headline(build: Build) -> Headline:
    if build.verdict is None:
        return Headline(f"Built {build.model}")
    texts = {
        "pass": "no stage hurts",
        "fail": f"{build.first_harmful} is the first stage that hurts",
        "inconclusive": "the check could not judge the stages",
    }
    return Headline(texts[build.verdict], build.verdict)


def _checks(build: Build) -> Table:
    checks = [(stage.stage, stage.check) for stage in build.stages if stage.check]
    rows = [
        (
            name,
            "hurts" if check.hurts else "unknown" if check.error is None else "fine",
            percent(check.error),
            percent(check.limit),
            MISSING if check.top1_changed is None else f"{check.top1_changed:,}",
        )
        for name, check in checks
    ]
    title = f"Each stage against its input, on {counted(checks[0][1].frames, 'frame')}" if checks else ""
    return Table(("stage", "check", "error", "limit", "top-1 changed"), rows, title, right_aligned=(2, 3, 4))


def _time(stage: BuiltStage) -> str:
    return "cached" if stage.cached else f"{stage.seconds:.1f} s"


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _facts(stage: BuiltStage) -> list[str]:
    shown = {name: value for name, value in stage.facts.items() if value not in (None, [], {})}
    return [f"{name.replace('_', ' ')}: {_fact(value)}" for name, value in shown.items()]


def _fact(value: Any) -> str:
    if isinstance(value, dict):
        return some(f"{key} {_fact(item)}" for key, item in value.items())
    if isinstance(value, list):
        firsts = (next(iter(item.values()), "") if isinstance(item, dict) else item for item in value)
        return some((shorten(str(first), 24) for first in firsts), 3)
    return f"{value:,}" if type(value) is int else number(value) if isinstance(value, float) else str(value)
