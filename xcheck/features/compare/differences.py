"""The settings in which two experiments differ."""

from pathlib import PurePath

from xcheck.features.compare.result import Difference
from xcheck.recording.secrets import without_secrets
from xcheck.records.experiment import Experiment


def differences(a: Experiment, b: Experiment) -> tuple[Difference, ...]:
    """What one side does not know, such as an import's preprocessing, is no difference."""
    same_runtime = a.provenance.runtime == b.provenance.runtime
    both_ran = bool(a.provenance.model and b.provenance.model)
    in_a, in_b = _settings(a, same_runtime and both_ran), _settings(b, same_runtime and both_ran)
    if a.provenance.model_hash == b.provenance.model_hash:
        in_a["model"] = in_b["model"]
    return tuple(
        Difference(setting, in_a.get(setting), in_b.get(setting))
        for setting in in_a | in_b
        if in_a.get(setting) != in_b.get(setting) and (both_ran or (in_a.get(setting) and in_b.get(setting)))
    )


def _settings(experiment: Experiment, shows_defaults: bool) -> dict[str, str | None]:
    made = experiment.provenance
    options = {key: str(value) for key, value in made.options.items()} if made.model else {}
    settings = {
        "model": made.model and f"{PurePath(made.model).name} ({(made.model_hash or '')[:8]})",
        "runtime": f"{made.runtime} {made.runtime_version or ''}".strip(),
        **({f"-o {key}": value for key, value in options.items()} if shows_defaults else {}),
        "options": None if shows_defaults else " ".join(f"{key}={value}" for key, value in options.items()),
        "precision": experiment.precision,
        "preprocess": _hook(made.preprocess, made.hook_hashes.get("preprocess")),
        "postprocess": _hook(made.postprocess, made.hook_hashes.get("postprocess")),
        "batch size": made.batch_size and str(made.batch_size),
        "output type": ", ".join(dict.fromkeys(spec.dtype for spec in experiment.outputs)) or None,
        "class offset": str(experiment.class_offset),
        "cpu": made.cpu,
        "build": " > ".join(str(stage.get("stage")) for stage in made.lineage) or None,
    }
    for stage in made.lineage:
        settings[f"{stage.get('stage')} version"] = stage.get("tool_version")
        for key, value in dict(stage.get("options") or {}).items():
            settings[f"{stage.get('stage')} --{key}"] = None if value is None else str(value)
    return {setting: value or None for setting, value in settings.items()}


def _hook(spec: str | None, digest: str | None) -> str | None:
    return f"{PurePath(spec).name} ({digest[:8]})" if spec and digest and ":" in spec else spec


def shown_differences(a: Experiment, b: Experiment) -> tuple[Difference, ...]:
    ours, theirs = a.provenance, b.provenance
    if (ours.options, ours.lineage) == (theirs.options, theirs.lineage):
        return differences(a, b)  # no value is shown, which spares `compare` loading any plug-in
    return differences(without_secrets(a), without_secrets(b))
