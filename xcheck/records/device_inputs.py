"""What `inputs` wrote."""

from dataclasses import dataclass
from typing import ClassVar

from xcheck.records.result import Result
from xcheck.records.tensors import TensorSpec


@dataclass(frozen=True)
class DeviceInputs(Result):
    view: ClassVar[str] = "device_inputs"

    experiment: str
    folder: str
    format: str
    frames: int
    inputs: tuple[TensorSpec, ...]  # as written; none for original files
    input_list: str
    manifest: str
