"""Files that a device wrote: `Result_N/<tensor>.raw`, one file per frame, or one raw file of all the frames."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from xcheck.formats.arrays import check_frame_size, parse_npy, parse_npz, parse_tensor_proto
from xcheck.formats.files import files_below, open_binary
from xcheck.formats.kinds import PICKLE_SUFFIXES
from xcheck.formats.manifest import MANIFEST_NAME
from xcheck.formats.text import read_lines
from xcheck.importers.base import Importer
from xcheck.importers.frame_files import FRAME, by_output, name_files, name_folders, numbered_folders, subfolders
from xcheck.importers.frames import FIRST, GAPS, ImportedFrame, batched, check_no_gaps, frames_per_batch
from xcheck.importers.printed import split_numbers, with_decimal_points
from xcheck.importers.raw import RawOutput, item_size
from xcheck.records.errors import InputError, counted, some, warn
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import Array, Tensors

_RAW = (".raw", ".bin", ".dat", ".out")
_TEXT = (".txt", ".csv", ".tsv")
_RAW_TYPE = re.compile(r"\.(fp?|float|u?int|[iu]|bf)(8|16|32|64)|\.(data|dump|tensor)")
_ARRAYS = (".npy", ".npz", ".pb")
_COMPANION = re.compile(r"(input_list\w*|labels|val_map|class_names|frames|readme|notes?|log)\.(txt|csv|tsv)", re.I)
_SAMPLED_FRAMES = 32
_SAMPLED_BYTES = 2**16

# One frame's files, by the output that each holds.
Files = Mapping[str, Path]


class FolderImporter(Importer):
    """Result_N/<tensor>.raw folders; a folder of one raw, .npy, .npz or text file per frame or layer; a raw file."""

    aliases: ClassVar[tuple[str, ...]] = ("raw", "qnn")
    options: ClassVar[tuple[Option, ...]] = (
        Option("each", "What one file holds. Layers lie in a folder for each frame.", str, "frame", ("frame", "layer")),
        FRAME,
        Option("files", "Take only the files whose name matches this pattern, such as '*.out'.", harmless=True),
        FIRST,
        GAPS,
    )
    priority = -10

    @classmethod
    def detect(cls, path: Path) -> bool:
        return path.is_dir() or path.suffix.lower() in (".raw", ".bin")

    def batches(self) -> Iterator[FrameBatch]:
        has_layers = self.settings["each"] == "layer"
        if self.settings["frame"] and not has_layers:
            raise InputError("-o frame says whose layers a folder holds. Add -o each=layer, or drop it.")
        if not self.path.is_dir():
            if has_layers:
                raise InputError(f"-o each=layer reads a folder, and {self.path} is a file. Name its folder.")
            return self._concatenated()
        folders = self._named_results() or (self._layer_folders() if has_layers else {})
        if folders:
            return self.layer_batches({name: self._tensor_files(path) for name, path in folders.items()}, folders)
        self.has_batch_axis = True
        return batched(self._read(self._single_files(), from_results=False), self.path)

    def layer_batches(self, frames: Mapping[str, Files], folders: Mapping[str, Path]) -> Iterator[FrameBatch]:
        """Of frames that each have a folder, with a file for each tensor."""
        every = dict.fromkeys(name for files in frames.values() for name in files)
        for frame, files in frames.items():
            if not files or len(files) < len(every):
                missing = some(name for name in every if name not in files)
                raise InputError(f"{folders[frame]} lacks the file of {missing or 'any output'}. Fetch it again.")
        self.has_batch_axis = True
        return batched(self._read(frames, from_results=True), self.path)

    def _named_results(self) -> dict[str, Path]:
        results = _result_folders(self.path)
        first = min([self.settings["first"] or 0, *results])
        check_no_gaps(list(results), first, "Result_{}", self.path, self.settings["gaps"])
        return {self.context.name(number - first): folder for number, folder in results.items()}

    def _layer_folders(self) -> dict[str, Path]:
        """Folders are frames, unless layers lie beside them: a slash in a layer's name makes one too."""
        is_one_frame = any("/" not in file for file in self._candidates(self.path))
        return name_folders([] if is_one_frame else subfolders(self.path), self)

    def _tensor_files(self, folder: Path) -> Files:
        files = {file.rpartition(".")[0] or file: folder / file for file in self._candidates(folder)}
        # Where a tool wrote both, take the float file, which needs no scale.
        for stem in [stem for stem in files if stem.endswith("_native")]:
            files.setdefault(stem.removesuffix("_native"), files.pop(stem))
        return files

    def _single_files(self) -> dict[str, Files]:
        files = self._candidates(self.path)
        if (self.path / "input_list.txt").exists():
            files = [file for file in files if file not in self.context.input_files] or files
        if not files:
            raise InputError(
                f"{self.path} holds no results: no Result_N folders, and no {', '.join(_RAW + _ARRAYS + _TEXT)} files. "
                "Check the path, or choose files with -o files=PATTERN."
            )
        groups = by_output(files, [spec.name for spec in self.context.outputs])
        named = {output: name_files(group, self) for output, group in groups.items()}
        frames = dict.fromkeys(frame for group in named.values() for frame in group)
        for output, group in named.items():
            if lacking := [frame for frame in frames if frame not in group]:
                raise InputError(
                    f"{self.path} lacks the file of {output} for frame {some(lacking, 3)}. Fetch it again."
                )
        return {frame: {output: self.path / group[frame] for output, group in named.items()} for frame in frames}

    def _candidates(self, folder: Path) -> list[str]:
        files = list(files_below(folder))
        if pattern := self.settings["files"]:
            return [file for file in files if Path(file).match(pattern)]
        binary = [file for file in files if _suffix(file) in _RAW + _ARRAYS]
        binary = binary or [file for file in files if _RAW_TYPE.fullmatch(_suffix(file))]
        text = [file for file in files if _suffix(file) in _TEXT and not _COMPANION.fullmatch(file)]
        pickles = [file for file in files if _suffix(file) in PICKLE_SUFFIXES]
        if pickles and not binary and not text:
            raise InputError(f"{folder / pickles[0]} is a pickle, which could run code. Save outputs with numpy.save.")
        chosen, others = (binary, text) if len(binary) >= len(text) else (text, binary)
        if others:
            warn(f"Left out {counted(len(others), 'file')} of another kind: {some(others, 3)}. See -o files=PATTERN.")
        return chosen or [file for file in files if _suffix(file) == ".json" and file != MANIFEST_NAME]

    def _read(self, frames: Mapping[str, Files], from_results: bool) -> Iterator[ImportedFrame]:
        first = next(iter(frames.values()))
        wanted = list(first)
        if all(_suffix(path) != ".npz" for path in first.values()):  # an archive names its own outputs
            self.outputs.bind(first)
            wanted = list(self.outputs.names)
        raw: dict[str, RawOutput] = {}
        lengths: dict[str, tuple[Path, int]] = {}
        for name, files in frames.items():
            outputs: Tensors = {}
            for output in wanted:
                path, suffix = files[output], _suffix(files[output])
                if suffix in _ARRAYS:
                    outputs |= _arrays(path, output)
                elif suffix in (*_TEXT, ".json"):
                    outputs[output] = self._text(path, output)
                else:
                    if output not in raw:
                        is_float = from_results and not path.stem.endswith("_native")
                        raw[output] = RawOutput(self, output, _samples(frames, output), is_float)
                    outputs[output] = raw[output].read(_content(path), path)
                if output in outputs and output not in raw:
                    size = outputs[output].size
                    self._check_length(output, path, size, lengths.setdefault(output, (path, size)))
            yield ImportedFrame(name, outputs)

    def _text(self, path: Path, output: str) -> Array:
        text = "\n".join(line for _, line in read_lines(path) if not line.startswith("#"))
        return self.printed[output].parse(split_numbers(with_decimal_points(text)), str(path))

    def _check_length(self, output: str, path: Path, length: int, first: tuple[Path, int]) -> None:
        """Text and arrays may vary by frame only where the reference or an option says so; arrays also by default."""
        has_fixed_length = self.outputs.shape(output) or self.outputs.twin(output) or output in self.printed
        if has_fixed_length and not self.outputs.varies(output) and not 0 < length == first[1]:
            compared = f", and {first[0]} holds {first[1]:,}" if first[0] != path else ""
            raise InputError(
                f"{path} holds {counted(length, 'value')}{compared}. Copy the one of the wrong length again. "
                "If the length varies by frame, say so, as in -o shape=?x6."
            )

    def _concatenated(self) -> Iterator[FrameBatch]:
        self.outputs.bind(["output"])
        size, names = self.path.stat().st_size, self.context.names
        with open_binary(self.path) as file:
            # As if it held all of the reference's frames, which tells float32 from the reference's own dtype.
            sample = file.read(min(size // len(names or [0]), 2**24))
            raw = RawOutput(self, "output", {"": sample})
            if raw.pattern is None or None in raw.pattern:
                raise InputError(f"{self.path} does not say how long a frame is. Add --like, or -o shape=N.")
            frame_bytes = math.prod(axis or 1 for axis in raw.pattern) * item_size(raw.dtype)
            check_frame_size(frame_bytes, str(self.path))
            if size % frame_bytes:
                raise InputError(
                    f"{self.path} has the wrong length: {size:,} bytes are no whole number of frames of "
                    f"{frame_bytes:,} ({raw.dtype}). Check -o dtype and -o shape, or copy it again."
                )
            file.seek(0)
            numbers = itertools.count()
            while block := file.read(frames_per_batch(frame_bytes) * frame_bytes):
                rows = raw.values(block).reshape(len(block) // frame_bytes, -1)
                yield FrameBatch([self.context.name(next(numbers)) for _ in rows], {"output": rows})


def _suffix(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122  (a Path per file is slow)


def _result_folders(folder: Path) -> dict[int, Path]:
    """They may be one level down, in a folder per graph."""
    if results := numbered_folders(folder, "Result_"):
        return results
    graphs = {path.name: found for path in sorted(folder.iterdir()) if (found := numbered_folders(path, "Result_"))}
    if len(graphs) > 1:
        raise InputError(f"{folder} holds several sets of Result_N folders: {some(graphs)}. Import one at a time.")
    return next(iter(graphs.values()), {})


def _content(path: Path) -> bytes:
    with open_binary(path) as file:
        check_frame_size(os.fstat(file.fileno()).st_size, str(path))
        return file.read()


def _samples(frames: Mapping[str, Files], output: str) -> dict[str, bytes]:
    first, *others = itertools.islice(frames, _SAMPLED_FRAMES)
    content = _content(frames[first][output])
    return {first: content} | {name: _content(frames[name][output]) for name in others if len(content) < _SAMPLED_BYTES}


def _arrays(path: Path, output: str) -> Tensors:
    if _suffix(path) == ".npz":
        return parse_npz(_content(path), str(path))
    return {output: (parse_npy if _suffix(path) == ".npy" else parse_tensor_proto)(_content(path), str(path))}
