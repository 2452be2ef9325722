"""`--postprocess`: the user's function or a built-in one, applied to each frame's dequantized outputs."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xcheck.checks.detection import yolo
from xcheck.checks.detection.heads import OTHER_CURE, OTHER_HEADS
from xcheck.datasets.hooks import Hook, HookSpec, names_code
from xcheck.graphs.metadata import Metadata, read_metadata
from xcheck.records.errors import InputError
from xcheck.records.tensors import Tensors, TensorSpec

NONE = "none"


@dataclass(frozen=True)
class Postprocess:
    hook: Hook
    is_built_in: bool = False  # so not the user's code: safe on several threads, and needs no consent
    task: str | None = None  # what its outputs are for, where that is known

    @classmethod
    def load(cls, spec: HookSpec | None, model: Path | None = None, classes: int | None = None) -> "Postprocess | None":
        """What the model's metadata, or else the number of class names, tells of a YOLO head goes into its spec."""
        if spec is None or spec == NONE:
            return None
        if names_code(spec):
            return cls(Hook.load(spec, "--postprocess"))
        if isinstance(spec, str) and yolo.is_yolo(spec):
            metadata = read_metadata(model) if model else Metadata()
            if metadata.yolo_task in OTHER_HEADS:
                head, extras = OTHER_HEADS[metadata.yolo_task]
                raise InputError(
                    f"The model's metadata says that it has {head}, with {extras} that --postprocess yolo does not "
                    f"read. {OTHER_CURE}"
                )
            decoder = yolo.Decoder(spec, metadata.classes or classes)
            hook = Hook(decoder.spec, hashlib.sha256(decoder.spec.encode()).hexdigest(), decoder)
            return cls(hook, is_built_in=True, task="detection")
        raise InputError(f"--postprocess {spec} is unknown. Give file.py:function, yolo[,KEY=VALUE...], or none.")

    def __call__(self, outputs: Tensors, specs: Mapping[str, TensorSpec], frame: str) -> Tensors:
        real = {
            name: specs[name].dequantize(value, np.float32) if name in specs and specs[name].scale else np.array(value)
            for name, value in outputs.items()
        }
        if self.is_built_in:
            return dict(self.hook.function(real))
        returned = self.hook(next(iter(real.values())) if len(real) == 1 else real, frame)
        return {
            key if isinstance(key, str) else "output" if len(returned) == 1 else f"output_{key}": value
            for key, value in returned.items()
        }
