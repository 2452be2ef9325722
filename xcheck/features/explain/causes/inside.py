"""Causes inside the model: found layer by layer, or by editing the reference until it gives the port's outputs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from xcheck.engine.simulation import Recipe
from xcheck.features.explain.case import FEW_FRAMES, Case
from xcheck.features.explain.cause import Cause, InputCause
from xcheck.features.explain.result import Finding
from xcheck.features.explain.rules import LIMITS, is_noise
from xcheck.features.explain.theory import Family, Site, Step, Theory, Variant
from xcheck.graphs import Edit
from xcheck.graphs.kinds import WEIGHTED
from xcheck.graphs.precision import flooring
from xcheck.numerics.values import spaced
from xcheck.records.errors import some
from xcheck.records.tensors import Array

_EPSILONS = ({"epsilon": 1e-3}, {"epsilon": 1e-5}, {"epsilon": 1e-6}, {"epsilon": 1e-12})
_COORDINATES = ("half_pixel", "asymmetric", "align_corners")
_CORNERS = tuple(
    {"alignCorners": mode == "align_corners", "halfPixelCenters": mode == "half_pixel"} for mode in _COORDINATES
)
# Attributes on which frameworks, converters and runtimes are known to disagree, by the type of op.
_READINGS: dict[str, tuple[Mapping[str, object], ...]] = {
    "Resize": (
        *({"coordinate_transformation_mode": mode} for mode in _COORDINATES),
        *({"mode": mode} for mode in ("nearest", "linear")),
        *({"nearest_mode": mode} for mode in ("floor", "round_prefer_ceil")),
    ),
    "RESIZE_BILINEAR": _CORNERS,
    "RESIZE_NEAREST_NEIGHBOR": _CORNERS,
    "AveragePool": ({"count_include_pad": 0}, {"count_include_pad": 1}),
    "Gelu": ({"approximate": "none"}, {"approximate": "tanh"}),
    "LeakyRelu": ({"alpha": 0.01}, {"alpha": 0.1}, {"alpha": 0.2}),
    "HardSigmoid": ({"alpha": 0.2}, {"alpha": 1 / 6}),
    "DepthToSpace": ({"mode": "DCR"}, {"mode": "CRD"}),
    **{f"{kind}Normalization": _EPSILONS for kind in ("Batch", "Layer", "Instance", "Group")},
}
_FLOORED = {"convolutions and matrix products": WEIGHTED, "pools": ("pool",), "ops": (*WEIGHTED, "pool", "add")}
_LEVELS = (255, 127)  # that a tensor's values get: half of them under a symmetric scale


class WrongLayer(Cause):
    """One op, or its weights. Where the layers can be compared, they also tell which of these causes it is."""

    id = "layer"

    def on_model(self, case: Case) -> Iterator[Step]:
        graph = case.a.runner.graph if case.a.runner and not case.b.runner else None
        for op_type, readings in _READINGS.items() if graph else ():
            ops = [op for op in graph.ops if op.type == op_type] if graph else []
            for reading in readings:
                if changed := [op for op in ops if any(not _is(op.attributes.get(k), v) for k, v in reading.items())]:
                    words = ", ".join(f"{key}={value}" for key, value in reading.items())
                    yield self.step(
                        Site.MODEL,
                        f"computes its {op_type} ({some(op.name for op in changed)}) as if it had {words}",
                        f"with {words}",
                        f"Check how the port's converter and runtime read the attributes of {op_type}.",
                        parameters={"op_type": op_type, "tensor": changed[0].outputs[0], "attributes": reading},
                        variant=Variant(edit=partial(Edit, attributes={op.index: reading for op in changed})),
                    )

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        report = case.layers()
        if report is None or (bad := report.first_bad) is None:
            return None
        op = f"the {bad.op_type or 'op'} that gives {bad.b}"
        what = {
            "layer": f"goes wrong at {op}",
            "rounding-mode": f"rounds with a bias at {op}",
            "coarse-quantization": f"is quantized too coarsely at {op}",
            "clipping": f"loses values to a quantization range at {op}",
        }[bad.cause]
        if bad.side == "a":
            what = f"is held against a reference that goes wrong at the {bad.op_type_a or 'op'} that gives {bad.a}"
        fix = bad.fix or f"Check the weights, attributes and quantization of {op}, or run that op on the CPU."
        return Finding(
            "reference" if bad.side == "a" else bad.cause,
            True,
            what,
            f"Layer by layer, that is the first op whose inputs agree and whose output does not: {bad.reason}.",
            f"{fix} `xcheck layers --extract FOLDER` writes it as a model of its own.",
            {"tensor": bad.b, "op_type": bad.op_type, "nodes": list(bad.nodes), "attributes": bad.attributes},
            error_without=float(errors.mean()),
        )

    def obstacle(self, case: Case) -> str | None:
        return None if case.has_compared_layers else "the layers were not compared"


def _is(value: object, wanted: object) -> bool:
    if isinstance(value, float) and isinstance(wanted, float):
        return bool(np.float32(value) == np.float32(wanted))
    return value == wanted


class _InsideCause(InputCause):
    def obstacle(self, case: Case) -> str | None:
        is_tested = case.has_compared_layers or (case.a.runner and any(True for _ in self.on_model(case)))
        return None if is_tested else "the layers were not compared"


class RoundingMode(_InsideCause):
    """Ops that floor where they should round, which biases each by half a step."""

    id = "rounding-mode"

    def on_model(self, case: Case) -> Iterator[Step]:
        runner = case.a.runner
        if runner is None or runner.graph is None or not case.is_quantized:
            return
        for ops, kinds in _FLOORED.items():
            if runner.has_float_activations:
                yield from self._simulated(case, ops, _LEVELS[0])
            elif flooring(runner.graph, kinds):
                yield self._floored(ops, partial(flooring, runner.graph, kinds))

    def families(self, case: Case, step: Step) -> Iterator[Family]:
        if "levels" in step.parameters:
            yield Family.among([one for n in _LEVELS for one in self._simulated(case, step.parameters["ops"], n)])

    def _simulated(self, case: Case, ops: str, levels: int) -> Iterator[Step]:
        simulation = case.a.runner.simulation if case.a.runner else None
        if simulation and simulation.flooring(_FLOORED[ops], levels):
            yield self._floored(ops, partial(simulation.flooring, _FLOORED[ops], levels), levels=levels)

    def _floored(self, ops: str, edit: Callable[[], Edit], **more: int) -> Step:
        return self.step(
            Site.MODEL,
            f"rounds the results of its {ops} down, where it should round to the nearest level",
            f"with its {ops} flooring",
            "Make the port's requantization round to the nearest level: add half a step before the shift.",
            parameters={"ops": ops, **more},
            variant=Variant(edit=edit),
        )


class CoarseQuantization(_InsideCause):
    """One scale for all channels of a weight, in a model that this harms."""

    id = "coarse-quantization"

    def on_model(self, case: Case) -> Iterator[Step]:
        runner, rows = case.a.runner, spaced(case.rows, FEW_FRAMES // 2)
        if runner is None or case.b.runner or not case.is_quantized or not runner.has_float_activations:
            return
        if runner.simulation is None or is_noise(case.error(Theory(), rows), case.noise().level):
            return
        for is_symmetric in (True, False):
            step = self.step(
                Site.MODEL,
                "has one scale for all the channels of each weight, which is too coarse for this model",
                "with weights quantized per tensor",
                "Quantize the weights per channel, or equalize the channels first.",
                parameters={"symmetric": is_symmetric},
                variant=Variant(edit=partial(runner.simulation.edit, Recipe("int8", False, is_symmetric=is_symmetric))),
            )
            harm = case.distance(Theory()).errors(*(case.predicted(one, rows) for one in (Theory(), Theory((step,)))))
            if is_noise(float(harm.mean()), case.noise().level):
                continue
            # No task says how much error a plain tensor can bear, so there only ruin is a fault.
            is_harmful = case.form.content != "values" or np.median(harm) >= LIMITS.unrelated
            what = "differs from the reference by the noise of quantization, with one scale for each weight tensor"
            yield step if is_harmful else dataclasses.replace(step, cause="quantization", what=what)
