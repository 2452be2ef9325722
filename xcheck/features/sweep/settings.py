"""The keys of an experiment file, and how those that apply to one run are combined."""

import inspect
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

from xcheck import registry
from xcheck.engine.engine import canonical_runtime
from xcheck.features.run.run import run
from xcheck.formats.files import existing
from xcheck.formats.text import read_toml
from xcheck.recording.secrets import Secrets, declared_by
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.options import Option, as_list, find_option, parse_pairs
from xcheck.tasks import all_criteria

Table = dict[str, Any]
_OWN_KEYS = ("build", "script_args", "policy", "slurm", "vars", "optional", "depends", "reference")
_GROUPS = ("options", "meta", "build", "policy", "slurm", "vars")  # whose entries can be set singly, as GROUP.KEY
_YARDSTICKS = ("calibrated", "baseline", "verify")
_MISPLACED = {
    "repo": "Name the repo with --repo.",
    "allow_code": "Give --allow-code on the command line.",
    "resume": "A sweep keeps its finished cells by itself; drop it.",
    "executor": "Give --executor on the command line.",
    "o": "What -o takes goes in the table options, as in options = { threads = 2 }.",
    "stages": "Build stages go under the key build.",
    **dict.fromkeys(
        (
            *all_criteria(),
            *(criterion.name for criterion in fields(Criteria)),
            *_YARDSTICKS,
            "max_loss",
            "common",
            "gates",
            "waivers",
        ),
        "It belongs under [policy].",
    ),
}
# Each key with its option of sbatch, the values that it takes, and an example.
_KEYS = {
    "partition": ("partition", r"\S+", "gpu"),
    "time": ("time", r"(\d+-)?\d+(:\d+){0,2}", "90 (minutes) or 1:30:00"),
    "memory": ("mem", r"(?i)\d+ ?([KMGT]B?)?", "8G"),
    "cpus": ("cpus-per-task", r"[1-9]\d*", "4"),
    "gpus": ("gpus-per-node", r"([\w.-]+:)?\d+", "1 or a100:1"),
    "gres": ("gres", r"\S+", "npu:1"),
    "account": ("account", r"\S+", "vision"),
}
_OTHER = "sbatch."
_RESERVED = ("array", "job-name", "output", "error", "wrap", "ntasks", "nodes")


@cache
def run_keys() -> dict[str, Option]:
    """The options of `run`, typed by its signature."""
    hints, keys = typing.get_type_hints(run), {}
    for name in inspect.signature(run).parameters.keys() - {"repo", "allow_code", "resume", "progress"}:
        kind = next((kind for kind in (bool, int, float) if hints[name] in (kind, kind | None)), str)
        is_count = name in ("limit", "batch_size", "jobs", "repeat")
        keys[name] = Option(name, "", kind, minimum=1 if is_count else 0 if kind in (int, float) else None)
    return keys


def spelled(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def canonical(key: str, also: tuple[str, ...] = ()) -> str:
    """The key as the code spells it. `also` are keys that the table may hold besides those of a run."""
    head, dot, rest = key.partition(".")
    known = sorted({*run_keys(), *_OWN_KEYS, *also})
    if spelled(head) in known and (not dot or (rest and spelled(head) in _GROUPS)):
        return spelled(head) + dot + rest
    if spelled(head) in known:
        raise InputError(f"The key {key!r} is unknown: {head} holds no keys of its own.")
    hint = f" {_MISPLACED[spelled(head)]}" if spelled(head) in _MISPLACED else did_you_mean(spelled(head), known)
    hint = hint or f" An option of the runtime is written options.{key}. The keys are: {', '.join(known)}."
    raise InputError(f"The key {key!r} is unknown.{hint}")


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `a.b = 1` as nested tables and `"a.b" = 1` as one key; here they mean the same."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@dataclass
class Settings:
    """What the file says of one run. A later `set` wins over an earlier one; tables and tags add up."""

    folder: Path  # of the file
    run: Table = field(default_factory=dict)  # arguments of `run`, but for its options, metadata and tags
    options: Table = field(default_factory=dict)
    meta: Table = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    stages: list[tuple[str, Table]] = field(default_factory=list)
    script_args: str | list[str] = ""
    policy: Table = field(default_factory=dict)
    slurm: Table = field(default_factory=dict)
    optional: bool = False
    depends: list[str] | None = None

    def set(self, key: str, value: Any) -> None:
        head, _, rest = key.partition(".")
        match head:
            case "options" | "meta":
                getattr(self, head).update(flattened({rest: value} if rest else _key_values(key, value)))
            case "slurm":
                entries = flattened({rest: value} if rest else _key_values(key, value))
                self.slurm |= {spelled(name): entry for name, entry in entries}
            case "tags":
                self.tags = as_list([*self.tags, *texts(key, value)])
            case "build" if rest:
                self._set_stage_option(key, value)
            case "build":
                self.stages = _stages(value)
            case "policy":
                self._set_policy(rest, value)
            case "optional":
                self.optional = Option(key, "", bool).convert(value, key)
            case "depends":
                self.depends = [*(self.depends or ()), *texts(key, value)]
            case "script_args":
                self.script_args = value if isinstance(value, str) else texts(key, value)
            case _:
                self.run[key] = _single(key, value)

    def _set_stage_option(self, key: str, value: Any) -> None:
        _, stage, *option = key.split(".", 2)
        given = dict(flattened({option[0]: value} if option else _key_values(key, value)))
        if stage not in dict(self.stages):
            self.stages = [*self.stages, (stage, {})]
        self.stages = [(name, options | given if name == stage else options) for name, options in self.stages]

    def _set_policy(self, path: str, value: Any) -> None:
        for key in reversed(path.split(".") if path else ()):
            value = {key: value}
        if isinstance(value, str):
            self.policy, value = {}, read_toml(existing(value, "The policy", self.folder))
        if not isinstance(value, dict):
            raise InputError(f"policy must be a table or the name of a file, not {value!r}.")
        changes = {spelled(key): entry for key, entry in value.items()}
        if any(changes.get(key) for key in _YARDSTICKS):  # a port's own yardstick stands in for the file's
            self.policy = {key: entry for key, entry in self.policy.items() if key not in _YARDSTICKS}
        self.policy = _overlaid(self.policy, changes)


def shown(values: Table, settings: Settings, secrets: Secrets) -> Table:
    """Keys of the file with their values, as a name or a report may show them."""
    runtimes = [canonical_runtime(settings.run["runtime"])] if "runtime" in settings.run else registry.names("runtime")

    def show(key: str, value: Any) -> Any:
        head, _, rest = key.partition(".")
        if head == "options" and not rest:
            value = _key_values(key, value)
        if isinstance(value, dict):
            return {name: show(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list) and key == "build":
            return [show(key, item) for item in value]
        if head == "options":
            declared = [option for name in runtimes for option in declared_by("runtime", name)]
            return secrets.value(find_option(declared, rest), value)
        if head == "build" and "." in rest:
            stage, _, option = rest.partition(".")
            return secrets.value(find_option(declared_by("stage", stage), option), value)
        return secrets.value(None, value) if head == "script_args" else value

    return {key: show(key, value) for key, value in values.items()}


def texts(key: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise InputError(f"{key} must be a text or a list of texts, not {value!r}.")
    return [str(item) for item in items]


def with_variables(value: Any, variables: Mapping[str, Any]) -> Any:
    """Fills in each `{name}` of `variables`. Other braces stay, as a command's placeholders must."""
    if isinstance(value, str):
        return re.sub(r"\{([\w-]+)\}", lambda match: str(variables.get(match[1], match[0])), value)
    if isinstance(value, list):
        return [with_variables(item, variables) for item in value]
    if isinstance(value, dict):
        return {key: with_variables(item, variables) for key, item in value.items()}
    return value


def _single(key: str, value: Any) -> Any:
    if isinstance(value, list):
        raise InputError(f"{key} takes one value. To try several, write matrix = {{ {key} = [...] }}.")
    option = run_keys()[key]
    if isinstance(value, dict) or (option.type is str and (isinstance(value, bool) or not str(value).strip())):
        raise InputError(f"{key} cannot be {value!r}. Give it the value that `xcheck run` would take.")
    return option.convert(value, key)


def _key_values(key: str, value: Any) -> Table:
    if isinstance(value, dict):
        return value
    return parse_pairs(texts(key, value), f"Unless it is a table, such as {{ threads = 2 }}, {key}")


def _stages(value: Any) -> list[tuple[str, Table]]:
    stages: list[tuple[str, Table]] = []
    for item in value if isinstance(value, list) else [value]:
        table = {item: {}} if isinstance(item, str) else item
        if not isinstance(table, dict) or not all(isinstance(options, dict) for options in table.values()):
            raise InputError(
                f'Cannot read the build stage {item!r}. Write build = ["optimize", {{ quantize = {{ frames = 50 }} }}].'
            )
        stages += [(name, dict(flattened(options))) for name, options in table.items()]
    return stages


def _overlaid(base: Table, changes: Table) -> Table:
    both = [key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict)]
    return base | changes | {key: _overlaid(base[key], changes[key]) for key in both}


def check_resources(resources: Mapping[str, Any]) -> dict[str, str | bool]:
    """The options of sbatch. True stands for one without a value."""
    options: dict[str, str | bool] = {}
    for key, value in resources.items():
        if key.startswith(_OTHER):
            name = key.removeprefix(_OTHER).lstrip("-_").replace("_", "-")
            if name in _RESERVED:
                raise InputError(f"The sweep sets sbatch's --{name} itself. Drop it.")
            if not re.fullmatch(r"[a-z][a-z-]+", name) or not str(value).isprintable():
                raise InputError(f"{name!r} = {value!r} is no option of sbatch. Write one such as qos=night.")
            if value is not False:
                options[name] = value is True or str(value) or True
        elif key not in _KEYS:
            hint = did_you_mean(key, _KEYS) or f" Any other option of sbatch is written sbatch.{key}."
            raise InputError(f"The key {key!r} is unknown under [slurm].{hint}")
        else:
            name, pattern, example = _KEYS[key]
            if not re.fullmatch(pattern, str(value)):
                raise InputError(f"Slurm's {key} cannot be {value!r}. Write it as {example}.")
            options[name] = re.sub("[ B]", "", str(value).upper()) if key == "memory" else str(value)
    return options
