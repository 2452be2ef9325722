"""The settings in which two experiments differ."""

from xcheck.features.compare.result import Difference
from xcheck.recording.secrets import without_secrets
from xcheck.recording.settings import context_of, settings_of
from xcheck.records.experiment import Experiment


def differences(a: Experiment, b: Experiment) -> tuple[Difference, ...]:
    """What one side does not know, such as an import's preprocessing, is no difference."""
    same_runtime = a.provenance.runtime == b.provenance.runtime
    both_ran = bool(a.provenance.model and b.provenance.model)
    in_a, in_b = settings_of(a, same_runtime and both_ran), settings_of(b, same_runtime and both_ran)
    if a.provenance.model_hash == b.provenance.model_hash:
        in_a["model"] = in_b["model"]
    in_a, in_b = in_a | context_of(a), in_b | context_of(b)
    found = (Difference(setting, in_a.get(setting), in_b.get(setting)) for setting in in_a | in_b)
    return tuple(each for each in found if each.a != each.b and ((each.a and each.b) or _may_lack(each, both_ran)))


def _may_lack(difference: Difference, both_ran: bool) -> bool:
    """Whether a side without this setting is known not to have had it."""
    return difference.setting.startswith("meta.") or (both_ran and difference.setting != "commit")


def shown_differences(a: Experiment, b: Experiment) -> tuple[Difference, ...]:
    ours, theirs = a.provenance, b.provenance
    if (ours.options, ours.lineage) == (theirs.options, theirs.lineage):
        return differences(a, b)  # no value is shown, which spares `compare` loading any plug-in
    return differences(without_secrets(a), without_secrets(b))
