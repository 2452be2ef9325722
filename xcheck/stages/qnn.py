"""The `qnn` stage."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from xcheck.adapters.onnxruntime import ONNX
from xcheck.records.options import Option, as_list
from xcheck.stages import onnx_files
from xcheck.stages.base import CALIBRATION, Facts, Options, Stage


class QNNStage(Stage):
    """Quantize an ONNX model with the settings that Qualcomm's HTP needs."""

    formats = (".onnx",)
    requires = ONNX
    lossless = False
    example = "xcheck build --save-model htp.onnx model.onnx qnn --activations uint16 --data photos --preprocess unit"
    options = (
        *CALIBRATION,
        Option("activations", "The type of activations.", str, "uint8", ("uint8", "uint16")),
        Option("weights", "The type of weights.", str, "int8", ("int8", "uint8")),
        Option("per-channel", "One scale per output channel of the weights.", bool, True),
        Option("calibration", "How ranges are chosen.", str, "minmax", ("minmax", "percentile", "entropy")),
        Option("exclude", "Op types or node names to leave in float, separated by commas.", harmless=True),
        onnx_files.SHAPES,
    )

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, Any]:
        onnx_files.given_shapes(options)
        return dict(options)

    @classmethod
    def run_arguments(cls, options: Options) -> list[str]:
        return ["--runtime", "qnn"]

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        from onnxruntime import quantization
        from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

        from xcheck.stages import quantize_onnx

        fixed = onnx_files.with_fixed_shapes(source, options)  # the HTP takes no op with a free axis
        is_8_bit = options["activations"] == "uint8"
        with quantize_onnx.quantizing(
            fixed, source, target, as_list(options["exclude"]), is_8_bit, self.scratch
        ) as job:
            settings = get_qnn_qdq_config(
                job.prepared,
                quantize_onnx.CalibrationFeeds(self.frames()),
                calibrate_method=quantize_onnx.method(options["calibration"]),
                activation_type=quantize_onnx.quantized_type(options["activations"]),
                weight_type=quantize_onnx.quantized_type(options["weights"]),
                per_channel=options["per-channel"],
                nodes_to_exclude=job.excluded,
            )
            quantization.quantize(job.prepared, job.quantized, settings)
        return job.facts
