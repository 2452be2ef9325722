"""Applies the common options and `--like` to an importer's batches: names, dtypes, shapes and quantization."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from xcheck.formats.shaping import Pattern, Shape, before_transposing, conformed, fill, transposition
from xcheck.importers.base import Importer
from xcheck.importers.frames import are_class_ids, class_ids
from xcheck.records.errors import InputError, note, some, warn
from xcheck.records.frames import FrameBatch
from xcheck.records.tensors import Array, Stack, TensorSpec, format_shape, stack
from xcheck.tasks import holds, may_hold


class Conformer:
    """Decides from the first batch, and holds the later ones to that."""

    def __init__(self, importer: Importer, first: FrameBatch) -> None:
        self._importer, self._options, self._context = importer, importer.outputs, importer.context
        self._options.bind(first.outputs)
        self._found = set(first.outputs)
        chosen = {name: first.outputs[name] for name in self._options.names}
        self._holds_classes = self._are_classes(chosen)
        self._dtypes = {name: self._dtype(name, frames) for name, frames in chosen.items()}
        self._specs = (
            {} if self._holds_classes else {name: self._spec(name, chosen[name][0], first.names[0]) for name in chosen}
        )
        is_quantized = any(importer.settings.get(key) is not None for key in ("scale", "zero-point"))
        if is_quantized and all(spec.scale is None for spec in self._specs.values()):
            raise InputError(f"{importer.path} holds no integer outputs for a scale to apply to. Check -o dtype.")
        lacking = [spec.name for spec in self._context.outputs if spec.name not in self._options.names.values()]
        if lacking and (unpaired := [name for name in self._specs if not self._options.twin(name)]):
            warn(
                f"The reference's {some(lacking, 3)} matches none of {some(unpaired, 3)}. "
                f"Pair them as in -o name.{unpaired[0]}={lacking[0]}."
            )

    def __call__(self, batch: FrameBatch) -> FrameBatch:
        if batch.outputs.keys() != self._found:
            raise InputError(f"In {self._importer.path}, frame {batch.names[0]} has other outputs than the first.")
        if self._holds_classes:
            frames = batch.outputs[next(iter(self._options.names))]
            if len({frame.size for frame in _distinct(frames)}) > 1:
                raise InputError(f"The frames of {self._importer.path} differ in length. Check that none is cut.")
            values = np.array([frame.ravel() for frame in frames]) if isinstance(frames, list) else np.asarray(frames)
            ids = class_ids(values.reshape(len(batch), -1), self._importer.path)
            return dataclasses.replace(batch, outputs={}, classes=ids)
        outputs = {
            stored: self._conform(name, batch.outputs[name], batch.names)
            for name, stored in self._options.names.items()
        }
        return dataclasses.replace(batch, outputs=outputs)

    def specs(self) -> dict[str, TensorSpec]:
        """By stored name. Print errors are final only after the last batch."""
        specs = {}
        for name, spec in self._specs.items():
            given = self._options.get("print-error", name)
            if given is not None or name in self._importer.printed:
                absolute, relative = (given, 0.0) if given is not None else self._importer.printed[name].errors()
                if given is None and self._is_rounded_to_units(name):
                    absolute = 0.5
                spec = dataclasses.replace(spec, print_error=absolute, relative_print_error=relative)
            specs[spec.name] = spec
        return specs

    def _is_rounded_to_units(self, name: str) -> bool:
        """As by `%.0f`. Whole scores are more likely quantized, and half a unit would hide any fault in them."""
        printed, is_real = self._importer.printed[name], self._dtypes[name].startswith("float")
        return printed.is_rounded and printed.are_integers and is_real and holds(self._context.task, "values")

    def _are_classes(self, outputs: dict[str, Stack]) -> bool:
        payload = self._importer.settings.get("payload")
        if payload == "top-k" and len(outputs) > 1:
            raise InputError(f"-o payload=top-k needs one output. Choose it with -o outputs={next(iter(outputs))}.")
        if len(outputs) != 1 or payload is not None or self._importer.task:
            return len(outputs) == 1 and payload == "top-k"
        ((name, frames),) = outputs.items()
        twin, task = self._options.twin(name), self._context.task
        is_declared = name in self._importer.specs or self._is_scaled(name)
        if is_declared or not may_hold(task, "classes") or not isinstance(frames, np.ndarray):
            return False
        if twin and fill(twin.shape, frames[0].size) is not None:
            return False
        if frames[0].size == 1:
            is_expected = task is not None or (self._context.names is not None and frames.max() > 1)
            return (self._are_integers(name, frames) or is_expected) and are_class_ids(frames)
        return self._are_integers(name, frames) and self._are_lists(frames.reshape(len(frames), -1))

    def _are_lists(self, rows: Array) -> bool:
        count = self._context.class_count
        if not count or not 0 < 2 * rows.shape[1] <= count or not are_class_ids(rows, count):
            return False
        if not np.diff(np.sort(rows, axis=1), axis=1).all():
            return False
        note(f"Reading each frame's {rows.shape[1]} integers as its best classes; -o payload=vector keeps them.")
        return True

    def _are_integers(self, name: str, frames: Stack) -> bool:
        printed = self._importer.printed.get(name)
        return printed.are_integers if printed else frames[0].dtype.kind in "iu"

    def _is_scaled(self, name: str) -> bool:
        return any(self._options.get(key, name) is not None for key in ("scale", "zero-point"))

    def _dtype(self, name: str, frames: Stack) -> str:
        given, twin = self._options.get("dtype", name), self._options.twin(name)
        if given:
            return "float32" if given == "bfloat16" else str(given)
        if name in self._importer.printed and self._are_integers(name, frames):  # text has no dtype of its own
            if self._is_scaled(name):
                return "int64"
            if twin and not twin.dtype.startswith("float"):
                return twin.dtype
            like = self._context.like
            if like and like.scores == "probabilities" and any(np.any(abs(frame) > 1) for frame in frames):
                return "int64"
        return str(frames[0].dtype.name)

    def _spec(self, name: str, values: Array, frame: str) -> TensorSpec:
        options, dtype, twin = self._options, self._dtypes[name], self._options.twin(name)
        declared = self._importer.specs.get(name) or TensorSpec(name, dtype, ())
        shape = self._conform_frame(name, np.asarray(values), frame).shape
        is_unfolded = np.squeeze(values).ndim <= 1 < sum(axis > 1 for axis in shape)
        if is_unfolded and self._importer.declares_shapes and not options.shape(name):
            warn(f"The output {name} is stored flat, and takes the reference's shape, {format_shape(shape)}.")
        spec = dataclasses.replace(declared, name=options.names[name], dtype=dtype, shape=shape)
        if np.dtype(dtype).kind not in "iu":
            if options.own("scale", name) is not None:
                raise InputError(f"The output {name} holds {dtype}, and a scale applies to integers. Check -o dtype.")
            return spec
        if spec.scale is None and twin and twin.dtype == dtype:
            spec = dataclasses.replace(spec, scale=twin.scale, zero_point=twin.zero_point)
        if self._is_scaled(name):
            scale, zero_point = options.get("scale", name), options.get("zero-point", name)
            zero_point = spec.zero_point if zero_point is None else zero_point
            return dataclasses.replace(spec, scale=scale or spec.scale or 1.0, zero_point=zero_point)
        is_label_map = twin and holds(self._context.task, "pixels") and conformed(shape, twin.shape) is None
        if twin and spec.scale is None and (twin.scale or twin.dtype.startswith("float")) and not is_label_map:
            suffix = f".{name}" if len(options.names) > 1 else ""
            raise InputError(
                f"The output {name} of {self._importer.path} holds integers ({dtype}) and the reference's holds "
                f"{twin.dtype}, so their meaning is unknown. Add -o scale{suffix}=S -o zero-point{suffix}=Z "
                "(a scale of 1 for plain integers)."
            )
        return spec

    def _conform(self, name: str, frames: Stack, names: Sequence[str]) -> Stack:
        twin = self._options.twin(name)
        if isinstance(frames, np.ndarray) and not (twin and twin.shape.count(None) > 1):
            stored, axes, final = self._arrangement(name, frames.shape[1:], names[0])
            moved = frames.reshape(len(frames), *stored).transpose(0, *(axis + 1 for axis in axes))
            return self._cast(name, np.ascontiguousarray(moved).reshape(len(frames), *final))
        parts = zip(frames, names)
        return stack([self._cast(name, self._conform_frame(name, np.asarray(part), frame)) for part, frame in parts])

    def _conform_frame(self, name: str, values: Array, frame: str) -> Array:
        stored, axes, final = self._arrangement(name, values.shape, frame)
        return np.asarray(values.reshape(stored).transpose(axes), order="C").reshape(final)

    def _arrangement(self, name: str, shape: Shape, frame: str) -> tuple[Shape, Shape, Shape]:
        """The shape that the values were stored in, the transposition to apply, and the shape to give the result."""
        wanted, given = self._wanted(name, shape, frame), self._options.shape(name)
        if given:
            if (filled := fill(given, math.prod(shape))) is None:
                raise InputError(
                    f"In {self._importer.path}, {name} of frame {frame} holds {math.prod(shape):,} values, which is "
                    f"not the shape {format_shape(given)}. Check -o shape and -o dtype."
                )
            shape = filled
        layout = self._layout(name, shape, wanted)
        if layout and wanted and not given:
            shape = conformed(shape, before_transposing(wanted, transposition(layout, len(wanted)))) or shape
        if layout and len(shape) < 2 and not wanted:
            raise InputError(f"-o layout needs the shape of {name}. Add --like, or -o shape as it is stored.")
        axes = transposition(layout, len(shape)) if layout else tuple(range(len(shape)))
        final = tuple(shape[axis] for axis in axes)
        if wanted is None:
            is_batch = self._importer.has_batch_axis and final[:1] == (1,) and len(final) > 1
            return shape, axes, final[1:] if is_batch else final
        if (fitted := conformed(final, wanted)) is None and not layout:
            self._suggest_layout(name, shape, wanted)
        return shape, axes, final if fitted is None else fitted

    def _wanted(self, name: str, shape: Shape, frame: str) -> Pattern | None:
        twin = self._options.twin(name)
        if twin and twin.shape.count(None) > 1 and len(shape) == 1:
            return self._context.shape_in_frame(twin.name, frame) or twin.shape
        return twin.shape if twin else None

    def _layout(self, name: str, shape: Shape, wanted: Pattern | None) -> str | None:
        """None where the values are already in the reference's order."""
        layout: str | None = self._options.get("layout", name)
        if layout and wanted and layout.lower() == self._context.layout and conformed(shape, wanted) is not None:
            if len(wanted) >= 3:
                warn(f"The reference takes {layout} too, so {name} is not transposed. -o layout=2,0,1 or 1,2,0 would.")
            return None
        return layout

    def _suggest_layout(self, name: str, shape: Shape, wanted: Pattern) -> None:
        for layout in ("nhwc", "nchw"):
            if conformed(tuple(shape[axis] for axis in transposition(layout, len(shape))), wanted) is not None:
                warn(
                    f"The output {name} is {format_shape(shape)} and the reference's is {format_shape(wanted)}. "
                    f"If it is stored as {layout.upper()}, add -o layout={layout}."
                )
                return

    def _cast(self, name: str, values: Array) -> Array:
        dtype = np.dtype(self._dtypes[name])
        if values.dtype == dtype or not (name in self._importer.printed or self._options.get("dtype", name)):
            return values
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
        if dtype.kind != "f" and not np.array_equal(cast, values):
            raise InputError(
                f"The output {name} of {self._importer.path} holds {values[cast != values][0]:g}, which is no {dtype}. "
                "Name its type with -o dtype=TYPE, and add -o scale=S -o zero-point=Z if it is quantized."
            )
        return cast


def _distinct(frames: Stack) -> Stack:
    return frames[:1] if isinstance(frames, np.ndarray) else frames
