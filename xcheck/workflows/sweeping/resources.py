"""What a job asks of Slurm: the `[slurm]` table and the command line's options, as options of sbatch."""

import re
from collections.abc import Mapping
from typing import Any

from xcheck.records.errors import InputError, did_you_mean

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
