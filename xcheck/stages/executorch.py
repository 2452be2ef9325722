"""The `executorch` stage."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from xcheck.adapters.executorch import EXECUTORCH
from xcheck.records.errors import warn
from xcheck.records.options import Option
from xcheck.records.plain import to_plain
from xcheck.stages.base import Facts, Options, Stage


class ExecuTorchStage(Stage):
    """Lower a script's PyTorch model to an ExecuTorch program, with its ETRecord."""

    formats = (".py",)
    requires = EXECUTORCH
    produces = ".pte"
    example = "xcheck build --save-model model.pte script.py executorch --backend portable"
    options = (
        Option("backend", "xnnpack delegates every op that it can.", str, "xnnpack", ("xnnpack", "portable")),
        Option("etrecord", "Write MODEL.etrecord, for ExecuTorch's Inspector.", bool, True),
    )

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        model = self.load_script(source)
        # ExecuTorch calls the flatc of its environment, which need not be activated.
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        import torch
        from executorch.exir import to_edge_transform_and_lower

        with torch.no_grad():
            exported = torch.export.export(model.module, model.example)
        lowered = to_edge_transform_and_lower(
            exported, partitioner=_partitioners(options["backend"]), generate_etrecord=options["etrecord"]
        )
        delegated = _delegated_ops(lowered.exported_program().graph_module)
        program = lowered.to_executorch()
        with target.open("wb") as file:
            program.write_to_file(file)
        if options["etrecord"]:
            program.get_etrecord().save(f"{target}.etrecord")
        plan = program.executorch_program.execution_plan[0]
        instructions = _instructions(plan, delegated)
        # The runtime needs these for names and op types. An ETRecord has them too, but reading one unpickles it.
        description = {"inputs": model.inputs, "outputs": model.outputs, "instructions": instructions}
        Path(f"{target}.json").write_text(json.dumps(to_plain(description)), encoding="utf-8")
        portable = Counter(op for each in instructions.values() if each["backend"] == "CPU" for op in each["op_types"])
        if options["backend"] != "portable" and not delegated:
            warn("XNNPACK took none of the model's ops, so all of them run on the portable kernels.")
        return {
            **model.facts(),
            "arena_bytes": sum(plan.non_const_buffer_sizes[1:]),
            "delegated_ops": sum(map(len, delegated)),
            "portable_ops": dict(portable),
        }


def _partitioners(backend: str) -> list[Any] | None:
    if backend == "portable":
        return None
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return [XnnpackPartitioner()]


def _delegated_ops(graph_module: Any) -> list[list[str]]:
    """The op types inside each call of a delegate, in the order of the calls."""
    calls = [node for node in graph_module.graph.nodes if "call_delegate" in str(node.target)]
    graphs = [getattr(graph_module, call.args[0].target).original_module.graph for call in calls]
    names = [[node.target.__name__ for node in graph.nodes if node.op == "call_function"] for graph in graphs]
    return [[name.split(".")[1] for name in each if "." in name] for each in names]


def _instructions(plan: Any, delegated: list[list[str]]) -> dict[str, dict[str, Any]]:
    """What each instruction runs, under the `chain.instruction` that an ETDump's events carry."""
    described = {}
    remaining = iter(delegated)
    for chain_index, chain in enumerate(plan.chains):
        for index, instruction in enumerate(chain.instructions):
            call = instruction.instr_args
            if hasattr(call, "delegate_index"):
                what = {"backend": plan.delegates[call.delegate_index].id, "op_types": next(remaining, [])}
            elif hasattr(call, "op_index"):
                what = {"backend": "CPU", "op_types": [plan.operators[call.op_index].name.partition("::")[2]]}
            else:
                continue
            described[f"{chain_index}.{index}"] = what
    return described
