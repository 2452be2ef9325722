"""The judge of each task. Each loads on first use, to keep `compare` quick to start."""

import importlib

from xcheck.tasks.judge import Judge

_JUDGES = {
    "classification": "classification.judge:ClassificationJudge",
    "tensor": "tensors.judge:TensorJudge",
    "detection": "detection.judge:DetectionJudge",
    "segmentation": "segmentation.judge:SegmentationJudge",
    "embedding": "embedding.judge:EmbeddingJudge",
}


def judge_for(task: str) -> type[Judge]:
    module, _, name = _JUDGES[task].partition(":")
    judge: type[Judge] = getattr(importlib.import_module(f"xcheck.checks.{module}"), name)
    return judge
