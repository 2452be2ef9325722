"""Faults with random parameters, planted around a model as a careless port would have them.

A fault sets one or more stages of a `Port`. It returns False where it does not apply to the subject.
"""

from dataclasses import dataclass, field

import cv2
import numpy as np

from scripts.faults.subjects import Device, Subject


@dataclass
class Port:
    subject: Subject
    device: Device
    sound: np.ndarray | None = None  # the device's raw outputs without any fault
    loading: dict = field(default_factory=dict)
    on_bytes: list = field(default_factory=list)
    on_values: list = field(default_factory=list)
    written_as: type | None = None  # the type that the input buffer is filled with
    on_raw: list = field(default_factory=list)
    decoding: dict = field(default_factory=dict)
    on_outputs: list = field(default_factory=list)
    needs_scores: bool = False  # a map of classes would not show the fault for what it is

    def outputs(self):
        is_fed_wrongly = self.loading or self.on_bytes or self.on_values or self.written_as
        values = self.raw() if is_fed_wrongly else self.sound
        for change in (*self.on_raw, self.device.real, lambda y: self.subject.decoded(y, **self.decoding)):
            values = change(values)
        for change in self.on_outputs:
            values = change(values)
        return values

    def raw(self):
        values = self.subject.pixels(**self.loading) if self.loading else self.subject.levels
        for change in (*self.on_bytes, self.subject.values, *self.on_values):
            values = change(values)
        if not self.written_as:
            return self.device.raw(self.device.fed(values))
        rows = values.astype(self.written_as).reshape(len(values), -1).view(self.device.input["dtype"])
        return self.device.raw(_cut_or_padded(rows, values.shape))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _cut_or_padded(rows, shape):
    size = np.prod(shape[1:])
    return np.pad(rows[:, :size], ((0, 0), (0, max(0, size - rows.shape[1])))).reshape(shape)


def _where(frames, one, other):
    return np.where(frames.reshape(-1, *[1] * (other.ndim - 1)), one, other)


def _on_columns(columns, change):
    def changed(rows):
        result = rows.copy()
        result[..., columns] = np.where(rows[..., 4:5] > 0, change(rows[..., columns]), 0)
        return result

    return changed


def _planar(x):
    return np.moveaxis(x, -1, 1).reshape(x.shape)


def _interleaved(x):
    return np.moveaxis(x.reshape(len(x), x.shape[-1], *x.shape[1:-1]), 1, -1)


def channel_order(port, rng):
    order = pick(rng, [2, 1, 0], [2, 1, 0], [1, 2, 0])
    return port.subject.size > 0 and port.on_bytes.append(lambda x: x[..., order])


def through_yuv(written=(0.299, 0.114), read=(0.299, 0.114), gains=(1, 1, 1), order=(0, 1, 2), floor=0):
    """`written` and `read` are the shares of red and blue in the luma."""

    def matrix(red, blue):
        luma = np.array([red, 1 - red - blue, blue])
        return np.array([luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)])

    total = np.linalg.inv(matrix(*read)) @ (np.array(gains)[:, None] * matrix(*written))[list(order)]
    return lambda x: np.rint(x @ np.float32(total.T) + np.float32(floor)).clip(0, 255)


_LIMITED, _BT709 = np.array([219, 224, 224]) / 255, (0.2126, 0.0722)
LIMITED_RANGE = through_yuv(gains=_LIMITED, floor=16)


def color(port, rng):
    choices = [LIMITED_RANGE, through_yuv(gains=1 / _LIMITED, floor=-16 * 255 / 219), through_yuv(order=(0, 2, 1))]
    choices.append(pick(rng, through_yuv(written=_BT709), through_yuv(read=_BT709)))
    return port.subject.size > 0 and port.on_bytes.append(pick(rng, *choices))


def orientation(port, rng):
    turns = [lambda x: x[:, ::-1], lambda x: x[:, :, ::-1], lambda x: x.swapaxes(1, 2)]
    turns += [lambda x, quarters=quarters: np.rot90(x, quarters, (1, 2)) for quarters in (1, 2, 3)]
    return port.subject.size > 0 and port.on_bytes.append(pick(rng, *turns))


def layout(port, rng):
    if port.subject.size:
        return port.on_values.append(pick(rng, _planar, _interleaved))
    return port.subject.levels.ndim == 4 and port.on_values.append(lambda x: x.swapaxes(1, 2).reshape(x.shape))


def output_layout(port, rng):
    port.needs_scores = True
    return port.subject.output in ("map", "tokens") and port.on_outputs.append(pick(rng, _planar, _interleaved))


def stride(port, rng):
    if port.subject.levels.ndim != 4:
        return False
    width = port.subject.levels.shape[2]
    extra = pick(rng, *[-width % alignment for alignment in (16, 32, 64, 128, 256) if width % alignment][:2])

    def padded_read_as_dense(x):
        return _cut_or_padded(np.pad(x, ((0, 0), (0, 0), (0, extra), (0, 0))).reshape(len(x), -1), x.shape)

    def dense_read_as_padded(x):
        return _cut_or_padded(x.reshape(len(x), -1), (*x.shape[:2], width + extra, x.shape[3]))[:, :, :width]

    return port.on_bytes.append(pick(rng, padded_read_as_dense, dense_read_as_padded))


def moved(steps, fill="edge"):
    """By so many steps along each axis after the frames'."""
    steps = [0, *steps]

    def change(x):
        pads = [(max(step, 0), max(-step, 0)) for step in steps] + [(0, 0)] * (x.ndim - len(steps))
        return np.pad(x, pads, fill)[tuple(slice(after, after + size) for (_, after), size in zip(pads, x.shape))]

    return change


def _random_move(rng, axes):
    step = int(rng.integers(1, 5)) * pick(rng, -1, 1)
    steps = pick(rng, [step, 0], [0, step], [step, step]) if axes == 2 else [step]
    return moved(steps, pick(rng, "edge", "constant", "wrap"))


def shift(port, rng):
    return port.subject.levels.ndim == 4 and port.on_bytes.append(_random_move(rng, 2 if port.subject.size else 1))


def output_shift(port, rng):
    axes = {"map": 2, "tokens": 1}.get(port.subject.output)
    return axes is not None and port.on_outputs.append(_random_move(rng, axes))


def resize(port, rng):
    choices = [{"fit": "crop", "crop": rng.uniform(0.6, 0.82)}]
    if port.subject.size > 32:  # the smallest pictures are square, and already of the model's size
        choices += [{"method": "NEAREST"}, {"fit": "stretch"}, {"fit": "letterbox", "pad": int(rng.integers(256))}]
    return port.subject.size > 0 and port.loading.update(pick(rng, *choices))


def resize_then_crop(port, rng):
    method = pick(rng, cv2.INTER_LINEAR, cv2.INTER_LINEAR, cv2.INTER_AREA, cv2.INTER_CUBIC)
    return port.subject.size > 0 and port.loading.update(opencv=method, crop=pick(rng, 0.875, 0.875, 224 / 232, 0.9))


def normalization(port, rng):
    subject = port.subject
    gain, shift = np.exp(rng.uniform(0.3, 0.8) * pick(rng, -1, 1)), rng.uniform(-0.15, 0.15) * 255 * subject.gain
    choices = [lambda x: x * gain + shift]
    if subject.size:
        mean, std = rng.uniform(-40, 40, 3) * subject.gain, rng.uniform(0.7, 1.5, 3)
        usual = [(1, 0), (1 / 255, 0), (1 / 127.5, -1)]
        other = pick(rng, *(scaling for scaling in usual if not np.allclose(scaling[0], subject.gain, rtol=0.1)))
        choices += [lambda x: (x - mean) / std, lambda x: (x - subject.offset) / subject.gain * other[0] + other[1]]
    return not subject.is_text and port.on_values.append(pick(rng, *choices))


def integer_normalization(port, rng):
    """A mean taken off in bytes, a gain that saturates them, or a division that leaves whole numbers."""
    mean, gain = rng.integers(100, 129), rng.uniform(1.3, 2)
    choices = [(port.on_bytes, lambda x: np.clip(x - mean, 0, 255)), (port.on_bytes, lambda x: (x - mean) % 256 + mean)]
    choices.append((port.on_bytes, lambda x: np.rint(x * gain).clip(0, 255)))
    if np.max(port.subject.gain) < 1:
        choices.append((port.on_values, pick(rng, np.trunc, np.floor, np.rint)))
    stage, change = pick(rng, *choices)
    return port.subject.size > 0 and stage.append(change)


def input_dtype(port, rng):
    def signed(x):
        return np.rint(x).astype(np.uint8).view(np.int8).astype(np.float32)

    return port.subject.levels.ndim == 4 and port.on_bytes.append(pick(rng, signed, lambda x: signed(x) + 128))


def input_width(port, rng):
    """The buffer is filled with a type of another width than the model reads."""
    if port.subject.is_text:
        return port.on_values.append(lambda x: np.ascontiguousarray(x).view(np.int32)[..., : x.shape[-1]])
    port.written_as = np.float16 if port.device.input["dtype"] == np.float32 else np.float32
    return None


def clipping(port, rng):
    subject, low, high = port.subject, rng.uniform(0.1, 0.3), rng.uniform(0.55, 0.8)
    if subject.is_detector or (rng.random() < 0.5 and not subject.is_text):
        port.on_values.append(lambda x: np.clip(x, *np.quantile(x[:, ::3], [low, high])))
    elif subject.output == "probabilities":
        port.on_outputs.append(lambda y: np.minimum(y, np.quantile(y.max(axis=1), low) * high))
    else:
        port.needs_scores = True
        port.on_outputs.append(lambda y: np.clip(y, *np.quantile(y[:, ::3], [low, high]).astype(np.float32)))


def narrow_range(port, rng):
    """An input calibrated from 0 to 1 and fed more, or boxes and scores under one scale."""
    if port.subject.output == "head":
        step = np.float32(rng.uniform(1, 1.4) * port.subject.size / 255)
        return port.on_raw.append(lambda y: np.rint(y / step) * step)
    return port.subject.size > 0 and np.min(port.subject.offset) < 0 and port.on_values.append(lambda x: x.clip(0, 1))


def state(port, rng):
    share, is_recurrent = rng.uniform(0.2, 0.6), rng.random() < 0.5

    def change(frames):
        mixed = frames.astype(np.float32)
        for index in range(1, len(frames)):
            mixed[index] += share * ((mixed if is_recurrent else frames)[index - 1] - frames[index])
        return mixed

    stages = [port.on_values] * (not port.subject.is_text) + [port.on_outputs] * (not port.subject.is_detector)
    pick(rng, *stages).append(change)


def padding(port, rng):
    return port.subject.is_text and port.on_values.append(lambda x: np.maximum(x, [[0], [1], [0]]))


def swapped_tensors(port, rng):
    if port.subject.is_text:
        return port.on_values.append(lambda x: x[:, [0, 2, 1]])
    return port.subject.output == "boxes" and port.on_outputs.append(lambda y: y[..., [0, 1, 2, 3, 5, 4]])


def postprocess(port, rng):
    if not port.subject.is_detector:
        return False
    choices = [{"conf": rng.uniform(0.35, 0.6)}, {"iou": rng.uniform(0.05, 0.25)}, {"most": int(rng.integers(1, 6))}]
    if port.subject.output == "head":
        choices += [{"iou": rng.uniform(0.6, 0.9)}, {"agnostic": True}]
    return port.decoding.update(pick(rng, *choices))


def box_order(port, rng):
    def with_sizes(boxes):
        return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)

    change = pick(rng, lambda boxes: boxes[..., [1, 0, 3, 2]], with_sizes)
    return port.subject.is_detector and port.on_outputs.append(_on_columns(slice(4), change))


def frame_shift(port, rng):
    lag = int(rng.integers(1, 6)) * pick(rng, -1, 1)
    port.on_outputs.append(lambda y: y[np.clip(np.arange(len(y)) + lag, 0, len(y) - 1)])


def stuck_output(port, rng):
    share = pick(rng, 0, rng.uniform(0.2, 0.8), rng.uniform(0.2, 0.8))
    port.on_outputs.append(lambda y: y[np.minimum(np.arange(len(y)), int(share * len(y)))])


def batch_position(port, rng):
    period = int(rng.integers(2, 9 if len(port.subject.levels) > 60 else 5))
    kind, slot = rng.integers(3), rng.integers(period)

    def change(y):
        index = np.arange(len(y))
        if kind == 0:
            return y[index - index % period]
        wrong = index % period != 0 if kind == 1 else index % period == slot
        return _where(wrong, 0 if kind == 1 else rng.permutation(y), y)

    port.on_outputs.append(change)


def output_scale(port, rng):
    gain, offset = float(np.exp(rng.uniform(0.4, 5.5) * pick(rng, -1, 1))), pick(rng, 0, rng.uniform(-3, 3))
    port.needs_scores = True
    scaled_boxes = _on_columns(slice(4), lambda boxes: boxes * gain)
    port.on_outputs.append(scaled_boxes if port.subject.is_detector else lambda y: (y + offset) * gain)


def output_dtype(port, rng):
    port.needs_scores = True
    if port.device.output["dtype"] != np.float32:
        other = np.uint8 if port.device.output["dtype"] == np.int8 else np.int8
        return port.on_raw.append(lambda q: q.view(other))
    choices = [np.ndarray.byteswap, lambda y: y.view(np.int32).astype(np.float64)]
    choices.append(lambda y: y.astype(np.float16).view(np.uint16).astype("f"))
    return not port.subject.is_detector and port.on_outputs.append(pick(rng, *choices))


def softmax(port, rng):
    output, port.needs_scores = port.subject.output, True
    axis = pick(rng, 1, 2, 3) if output == "map" else 1

    def again(y):
        return np.exp(y) / np.exp(y).sum(axis=axis, keepdims=True)

    def missing(y):
        return np.log(np.maximum(y, 1e-9)) + rng.uniform(2, 9, (len(y), 1))

    if port.subject.is_detector:
        return port.on_outputs.append(_on_columns([4], lambda scores: 1 / (1 + np.exp(-scores))))
    change = pick(rng, again, missing) if output == "probabilities" else again
    return output in ("probabilities", "logits", "map") and port.on_outputs.append(change)


def class_offset(port, rng):
    subject, step = port.subject, pick(rng, -1, 1, 2)
    if subject.is_detector:
        return port.on_outputs.append(_on_columns([5], lambda classes: classes + abs(step)))
    choices = [lambda y: np.roll(y, step, -1)]
    if subject.is_classifier:
        choices += [lambda y: np.pad(y, ((0, 0), (1, 0))), lambda y: y[:, 1:]]
    has_classes = (subject.is_classifier or subject.output == "map") and port.sound.shape[-1] > 2
    return has_classes and port.on_outputs.append(pick(rng, *choices))


def scrambled_patch(port, rng):
    """No cause covers this, so the right answer is `unknown`."""

    def change(x):
        rows = x.reshape(len(x), -1).copy()
        part = rng.permutation(rows.shape[1])[: rows.shape[1] // 2]
        rows[:, part] = rng.permutation(rows)[:, part]
        return rows.reshape(x.shape)

    port.on_bytes.append(change)


def mixed_outputs(port, rng):
    """Nor this."""
    port.on_outputs.append(lambda y: _where(rng.random(len(y)) < 0.7, rng.permutation(y), y))


def faint_faults(subject, rng):
    """Each is a cause, and its forms from the weakest up, as arguments of `Port`."""
    sign, strengths = pick(rng, -1, 1), np.geomspace(0.004, 0.3, 24).tolist()

    def on_bytes(change):
        return [{"on_bytes": [lambda x, strength=strength: change(x, strength)]} for strength in strengths]

    def blurred(x, strength):
        weights = np.float32([strength, 1 - 2 * strength, strength])
        return np.stack([cv2.sepFilter2D(frame, -1, weights, weights) for frame in x])

    yield "normalization", on_bytes(lambda x, strength: x * (1 + sign * strength))
    yield "normalization", on_bytes(lambda x, strength: x + sign * 255 * strength)
    yield "resize", on_bytes(blurred)
    yield "resize", [{"loading": {"crop": subject.loading.get("crop", 1) - cut}} for cut in strengths[:12]]
    for method in ("BICUBIC", "LANCZOS", "BOX"):
        yield "resize", [{"loading": {"method": method}}]
    yield "shift", [{"on_bytes": [moved(pick(rng, [0, sign], [sign, 0]))]}]
    for change in (LIMITED_RANGE, through_yuv(read=_BT709)):
        yield "color", [{"on_bytes": [change]}]


FAULTS = {
    "channel-order": [channel_order],
    "color": [color],
    "orientation": [orientation],
    "layout": [layout, output_layout],
    "stride": [stride],
    "shift": [shift, output_shift],
    "resize": [resize, resize_then_crop],
    "normalization": [normalization, integer_normalization],
    "input-dtype": [input_dtype, input_width],
    "clipping": [clipping, narrow_range],
    "state": [state],
    "padding": [padding],
    "output-order": [swapped_tensors],
    "postprocess": [postprocess, box_order],
    "frame-shift": [frame_shift],
    "stuck-output": [stuck_output],
    "batch-position": [batch_position],
    "output-scale": [output_scale],
    "output-dtype": [output_dtype],
    "softmax": [softmax],
    "class-offset": [class_offset],
    "unknown": [scrambled_patch, mixed_outputs],
}
SEEN_IN_CLASSES = (
    *("channel-order", "orientation", "layout", "resize", "normalization", "input-dtype"),
    *("frame-shift", "class-offset"),
)
PAIRS = (
    ("channel-order", "normalization"),
    ("channel-order", "orientation"),
    ("channel-order", "resize"),
    ("channel-order", "softmax"),
    ("orientation", "class-offset"),
    ("normalization", "frame-shift"),
    ("layout", "output-scale"),
    ("frame-shift", "output-scale"),
    ("softmax", "batch-position"),
    ("input-dtype", "stuck-output"),
)
