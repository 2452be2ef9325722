"""The judge of each task. Each loads on first use, to keep `compare` quick to start."""

import importlib

from xcheck.checks.judge import Judge

_JUDGES = {
    "classification": "classification:ClassificationJudge",
    "tensor": "tensors:TensorJudge",
    "detection": "detection:DetectionJudge",
    "segmentation": "segmentation:SegmentationJudge",
    "embedding": "embedding:EmbeddingJudge",
}


def judge_for(task: str) -> type[Judge]:
    module, _, name = _JUDGES[task].partition(":")
    judge: type[Judge] = getattr(importlib.import_module(f"xcheck.checks.{module}"), name)
    return judge
