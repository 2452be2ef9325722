from collections.abc import Iterator

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause, Sample
from xcheck.diagnosis.outputs import called, differing, repairing
from xcheck.diagnosis.theory import Stage, Step
from xcheck.diagnosis.values import affine_fits


class OutputScale(Cause):
    """An output that is an affine function of the reference's: not dequantized, or with the wrong numbers."""

    id = "output-scale"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours, theirs in differing(sample) if not case.form.ranks else ():
            if case.form.port_is_list or case.form.reference_is_list:  # only the best score is surely on both lists
                ours, theirs = ours.max(axis=1, keepdims=True), theirs.max(axis=1, keepdims=True)
            for gain, offset in affine_fits(ours, theirs):
                yield self._scaled(name, called(name, sample), gain, offset)

    def obstacle(self, case: Case) -> str | None:
        return "a record holds no scores" if case.form.ranks else None

    def _scaled(self, name: str, output: str, gain: float, offset: float) -> Step:
        shown = round(offset / gain, 4) * gain + 0.0
        return self.step(
            Stage.OUTPUT_RANGE,
            f"gives {output} as {gain:.4g} times the reference's{f', plus {shown:.4g}' * bool(shown)}",
            "with that scale undone",
            f"Dequantize {name} with its own scale and zero point: real = (value - zero_point) * scale. Here that "
            f"takes a scale of about {1 / gain:.6g} and a zero point of about {shown:.4g}; for integer outputs, "
            "`xcheck import` takes them as -o scale=S -o zero-point=Z.",
            parameters={"gain": gain, "offset": offset},
            target=name,
            is_fitted=True,
            repair=repairing(name, lambda values: (values - offset) / gain),
        )
