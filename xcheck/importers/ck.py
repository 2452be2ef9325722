"""Collective Knowledge experiments: `frame_predictions` in each of its forms."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.formats.json_stream import read_json
from xcheck.formats.mlperf_log import spooled_log
from xcheck.importers.base import Importer, head_text
from xcheck.importers.frames import ImportedFrame, batched
from xcheck.importers.mlperf import LOG_OPTIONS, LogFrames
from xcheck.records.errors import InputError, counted, some, warn
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option, as_list
from xcheck.tasks import task_holding

_POINT = re.compile(r"ckp-([0-9a-zA-Z]+)\.(\d{4})\.json")
_PREPROCESSED = re.compile(r"\.(rgb8|rgbf32)$")  # later releases call these frames .JPEG


class CkImporter(Importer):
    """A Collective Knowledge experiment's folder, one of its ckp-*.0001.json files, or tmp-ck-timer.json."""

    options = (
        Option("point", "Which of several points: the start of UID, or UID.NNNN.", harmless=True),
        Option("repetition", "Which repetition, from 0.", int, 0, minimum=0),
        *LOG_OPTIONS,
    )

    @classmethod
    def detect(cls, path: Path) -> bool:
        if path.is_dir():
            return any(_POINT.fullmatch(file.name) for file in path.glob("ckp-*.json"))
        if _POINT.fullmatch(path.name) or path.name == "tmp-ck-timer.json":
            return True
        head = head_text(path)
        return head.startswith("{") and ('"frame_predictions"' in head or '"characteristics_list"' in head)

    def batches(self) -> Iterator[FrameBatch]:
        file = self._point()
        try:
            self.tags = _tags(file.parent) if _POINT.fullmatch(file.name) else []
            run = self._run(read_json(file), file)
            if "frame_predictions" not in run and "mlperf_log" in run:
                with spooled_log(run["mlperf_log"]["accuracy"], str(file)) as log:
                    yield from LogFrames(self, log).batches()
            elif "frame_predictions" in run:
                yield from batched(self._frames(run["frame_predictions"], file), file)
            else:
                raise InputError(f"{file} holds no frame_predictions. Record the experiment with its postprocessing.")
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(
                f"{file} is not laid out as CK writes it ({type(error).__name__}: {str(error)[:100]}). "
                "Use the experiment as it was recorded."
            ) from None

    def _point(self) -> Path:
        if not self.path.is_dir():
            return self.path
        points = {file.name[4:-5]: file for file in sorted(self.path.iterdir()) if _POINT.fullmatch(file.name)}
        if not points:
            raise InputError(f"{self.path} holds no ckp-*.0001.json. Name a CK experiment's own folder.")
        wanted = (self.settings["point"] or "").removeprefix("ckp-")
        chosen = [point for point in points if point.startswith(wanted) and ("." in wanted or point.endswith(".0001"))]
        if len(chosen) != 1:
            raise InputError(f"{self.path} holds the points {some(points, 8)}. Choose one with -o point=UID.")
        self.details["point"] = chosen[0]
        return points[chosen[0]]

    def _run(self, document: Any, file: Path) -> Any:
        runs = (
            [item["run"] for item in document["characteristics_list"]] if "characteristics_list" in document else None
        )
        runs, wanted = [document] if runs is None else runs, self.settings["repetition"]
        if wanted >= len(runs):
            raise InputError(f"{file} holds {counted(len(runs), 'repetition')}, from 0. Check -o repetition.")
        self.details["repetitions"] = len(runs)
        return runs[wanted]

    def _frames(self, predictions: Any, file: Path) -> Iterator[ImportedFrame]:
        is_list = isinstance(predictions, list)
        pairs = [(item.get("file_name"), item) for item in predictions] if is_list else list(predictions.items())
        if empty := sum(not item for _, item in pairs):
            warn(f"{file} has no prediction for {counted(empty, 'frame')}, as CK records none without a label.")
        for key, item in pairs:
            if not item:
                continue
            name = self.context.named(_PREPROCESSED.sub(".JPEG", key))
            label = _class(item["class_correct"]) if item.get("class_correct") is not None else None
            if "detections" in item:
                self.task = task_holding("boxes").name
                rows = [[*box["bbox"], box["prob"], int(str(box["class"]).split()[0])] for box in item["detections"]]
                yield ImportedFrame(name, {"detections": np.array(rows, np.float32).reshape(len(rows), 6)})
            elif "topn" in item:
                classes = [_class(entry["index"]) for entry in item["topn"]]
                yield ImportedFrame(name, {}, classes, [float(entry["prob"]) for entry in item["topn"]], label)
            else:
                yield ImportedFrame(name, {}, [_class(item["class_topmost"])], None, label)


def _class(value: Any) -> int:
    if not -1 <= int(value) == float(value) < 2**31:
        raise ValueError(f"{value} is no class")
    return int(value)


def _tags(folder: Path) -> list[str]:
    """The entry's own are a list, and its pipeline's one string."""
    files = [path for path in (folder / ".cm" / "meta.json", folder / "pipeline.json") if path.is_file()]
    found = [read_json(path).get("tags") or [] for path in files]
    return as_list([str(tag) for tags in found for tag in ([tags] if isinstance(tags, str) else tags)])
