"""The settings in which two experiments differ."""

from xcheck.features.compare.result import Difference
from xcheck.recording.secrets import without_secrets
from xcheck.recording.settings import settings_of
from xcheck.records.experiment import Experiment


def differences(a: Experiment, b: Experiment) -> tuple[Difference, ...]:
    """What one side does not know, such as an import's preprocessing, is no difference."""
    same_runtime = a.provenance.runtime == b.provenance.runtime
    both_ran = bool(a.provenance.model and b.provenance.model)
    in_a, in_b = settings_of(a, same_runtime and both_ran), settings_of(b, same_runtime and both_ran)
    if a.provenance.model_hash == b.provenance.model_hash:
        in_a["model"] = in_b["model"]
    return tuple(
        Difference(setting, in_a.get(setting), in_b.get(setting))
        for setting in in_a | in_b
        if in_a.get(setting) != in_b.get(setting) and (both_ran or (in_a.get(setting) and in_b.get(setting)))
    )


def shown_differences(a: Experiment, b: Experiment) -> tuple[Difference, ...]:
    ours, theirs = a.provenance, b.provenance
    if (ours.options, ours.lineage) == (theirs.options, theirs.lineage):
        return differences(a, b)  # no value is shown, which spares `compare` loading any plug-in
    return differences(without_secrets(a), without_secrets(b))
