"""Code that a record names runs again only if this user recorded it in this file, or allows it."""

from collections.abc import Sequence

from xcheck import registry
from xcheck.datasets.hooks import names_code
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment, Provenance
from xcheck.store.repo import Repo
from xcheck.workflows.execution.engine import code_in_options


def hooks_in(*specs: str | None) -> list[str]:
    return [spec for spec in specs if spec and names_code(spec)]


def code_in_engine(provenance: Provenance) -> list[str]:
    """What opening the record's runtime would run, besides the runtime itself."""
    if provenance.runtime not in registry.names("runtime"):
        return []
    code = code_in_options(provenance.runtime, provenance.options)
    if provenance.python:
        code.append(f"the interpreter {provenance.python}")
    if registry.load("runtime", provenance.runtime).model_is_code:
        code.append(f"the model {provenance.model}")
    return code


def seal_if_needed(repo: Repo, experiment: Experiment) -> None:
    made = experiment.provenance
    if hooks_in(made.preprocess, made.postprocess) or code_in_engine(made):
        repo.seal(experiment)


def require_consent(repo: Repo, experiment: Experiment, code: Sequence[str], allow_code: bool) -> None:
    if code and not allow_code and not repo.is_sealed(experiment):
        raise InputError(
            f"{experiment.label} was not recorded by you in this file, and it names code to run: {'; '.join(code)}. "
            "Read that code, then add --allow-code if you trust it."
        )
