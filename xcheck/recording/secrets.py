"""Keeps options' values out of reports, exports and bundles, unless their declaration says that they are harmless."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from xcheck import registry
from xcheck.records.errors import XcheckError
from xcheck.records.experiment import Experiment, Provenance, StageRecord
from xcheck.records.options import Option, find_option, is_hidden

LEFT_OUT = "(left out)"
_URL_SECRETS = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=\?)[\w.%-]+=[^\s'\"]+")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([A-Z_][A-Z0-9_]+=)("[^"]*"|'[^']*'|[^\s'"]+)""")
_OPTION_WORD = re.compile(r"(-o|--option=)?([^=]+)=(.*)", re.S)
_SHORTEST_VALUE, _SHORTEST_PART = 2, 4


def hidden(value: object) -> str:
    """What stands in for a value. It tells two values apart, but is of no help in guessing either."""
    from xcheck.store.repo import fingerprint

    return str(value) if is_hidden(value) else f"(hidden {fingerprint(str(value))[:6]})"


def declared_by(kind: str, name: object) -> Sequence[Option]:
    """Of a plug-in that is missing here, no option is known to be harmless."""
    try:
        plugin = registry.load(kind, str(name))
    except XcheckError:
        return ()
    if kind == "importer":
        from xcheck.importers.base import declared_options

        return declared_options(plugin)
    return tuple(plugin.options)


class Secrets:
    """Hides values, and remembers them, since a runtime or a program may repeat them in its logs."""

    def __init__(self, *experiments: Experiment) -> None:
        self._values: set[str] = set()
        for experiment in experiments:
            self._settings(experiment.provenance)

    def value(self, option: Option | None, value: Any) -> Any:
        if value is None or value == "":
            return value
        if isinstance(value, bool | int | float) or (option and option.may_show(value)):
            return _URL_SECRETS.sub(LEFT_OUT, value) if isinstance(value, str) else value
        if not is_hidden(value):
            self._values.update(map(str, value) if isinstance(value, list) else [str(value)])
        return hidden(value)

    def options(self, declared: Sequence[Option], options: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.value(find_option(declared, key), value) for key, value in options.items()}

    def text(self, text: str) -> str:
        """A message or a log, without the hidden values or their parts, credentials in URLs, or assignments."""
        words = sorted({word for value in self._values for word in _parts(value)}, key=len, reverse=True)
        if words:
            text = re.sub(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, words))})(?![^\W_])", "\0", text)
        text = _ASSIGNMENT.sub("\\1\0", _URL_SECRETS.sub("\0", text))
        return text.replace("\0", LEFT_OUT)

    def facts(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """What a runtime, an importer or a stage says of itself. Its placement names only ops and back ends."""
        return {key: value if key == "placement" else each_text(value, self.text) for key, value in facts.items()}

    def experiment(self, experiment: Experiment) -> Experiment:
        made = self._settings(experiment.provenance)
        details = dict(made.details)
        if isinstance(origin := details.get("exported"), dict):  # the rest of it may have lost the options behind it
            details["exported"] = {key: origin.get(key) for key in ("id", "name", "created")}
        made = dataclasses.replace(
            made,
            accelerator=made.accelerator and self.text(made.accelerator),
            command=tuple(self._command(made)),
            details=self.facts(details),
            lineage=tuple(self._with_facts(stage) for stage in made.lineage),
        )
        return dataclasses.replace(
            experiment,
            provenance=made,
            error=experiment.error and self.text(experiment.error),
            meta={key: without_credentials(value) for key, value in experiment.meta.items()},
            notes=tuple(dataclasses.replace(note, text=without_credentials(note.text)) for note in experiment.notes),
        )

    def _settings(self, made: Provenance) -> Provenance:
        options = self.options(_declarations(made), made.options) if made.options else {}
        return dataclasses.replace(made, options=options, lineage=tuple(map(self._stage, made.lineage)))

    def _stage(self, stage: StageRecord) -> StageRecord:
        if not stage.get("options"):
            return stage
        return {**stage, "options": self.options(declared_by("stage", stage.get("stage")), dict(stage["options"]))}

    def _with_facts(self, stage: StageRecord) -> StageRecord:
        return {**stage, "facts": each_text(stage["facts"], self.text)} if "facts" in stage else stage

    def _command(self, made: Provenance) -> Iterator[str]:
        """Only xcheck's own command lines can be read. Of another program, just the name is known to be harmless."""
        yield from made.command[:1]
        if made.command[:1] != ("xcheck",):
            return
        for before, word in zip(made.command, made.command[1:]):
            match = _OPTION_WORD.fullmatch(word)
            if match and (match[1] or before in ("-o", "--option")):
                value = self.value(find_option(_declarations(made), match[2].strip()), match[3])
                yield f"{match[1] or ''}{match[2]}={value}"
            else:
                yield _URL_SECRETS.sub(LEFT_OUT, word)


def without_secrets(experiment: Experiment) -> Experiment:
    return Secrets().experiment(experiment)


def without_credentials(text: str) -> str:
    """Metadata and notes are written to be read, and lose only the user, the password and the query of a URL."""
    return _URL_SECRETS.sub(LEFT_OUT, text)


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {each_text(key, change): each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _declarations(made: Provenance) -> Sequence[Option]:
    if made.runtime == Provenance.runtime:
        return declared_by("importer", made.import_format)
    return declared_by("runtime", made.runtime)


def _parts(value: str) -> Iterable[str]:
    """A value, its words, and their pieces. A command's flags and placeholders say nothing, and stay readable."""
    words = re.split(r"""[\s"']+""", re.sub(r"\{\w+\}|(?<!\S)--?[a-z][a-z-]*(?=[\s=])", " ", value))
    pieces = [piece for word in words for piece in re.split(r"[=:@,;&?/]", word)]
    whole = [value] if len(value) >= _SHORTEST_VALUE else []
    return [*whole, *(part for part in (*words, *pieces) if len(part) >= _SHORTEST_PART)]
