from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import QUANTIZATION
from xcheck.diagnosis.theory import Theory
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array


class Layer(Cause):
    """One op, or its weights. Final outputs cannot show this, so it takes both sides' intermediate tensors."""

    id = "layer"
    order = 60

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        is_kernel_noise = case.port.is_same_model and case.is_quantized(Theory()) and errors.mean() < QUANTIZATION
        found = case.port.bad_layer() if case.port.bad_layer and not is_kernel_noise else None
        if found is None:
            return None
        tensor, op_type = found.tensor, found.op_type
        return Finding(
            self.id,
            True,
            f"goes wrong at the {op_type} that gives {tensor}",
            "Layer by layer, that is the first op whose inputs agree with the reference's and whose output does not.",
            f"Check the weights, attributes and quantization of the {op_type} that gives {tensor}, or run that op on "
            "the CPU. `xcheck layers --extract FOLDER` writes it as a model of its own.",
            {"tensor": tensor, "op_type": op_type},
            error_without=float(errors.mean()),
        )

    def obstacle(self, case: Case) -> str | None:
        return None if case.port.has_layers() else "the layers were not compared"
