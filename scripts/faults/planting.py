"""Faults with random parameters, planted around a model as a careless port would have them.

A fault sets one or more stages of a `Port`. It returns False where it does not apply to the subject.
"""

from dataclasses import dataclass, field

import numpy as np

from scripts.faults.subjects import Device, Subject


@dataclass
class Port:
    subject: Subject
    device: Device
    loading: dict = field(default_factory=dict)
    on_bytes: list = field(default_factory=list)
    on_values: list = field(default_factory=list)
    on_raw: list = field(default_factory=list)
    on_outputs: list = field(default_factory=list)

    def outputs(self):
        values = self.subject.pixels(**self.loading) if self.loading else self.subject.levels
        for change in (*self.on_bytes, self.subject.values, *self.on_values, self.device.raw, *self.on_raw):
            values = change(values)
        for change in (self.device.real, *self.on_outputs):
            values = change(values)
        return values


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def channel_order(port, rng):
    order = pick(rng, [2, 1, 0], [2, 1, 0], [1, 2, 0])
    return port.subject.size > 0 and port.on_bytes.append(lambda x: x[..., order])


def orientation(port, rng):
    turns = [lambda x: x[:, ::-1], lambda x: x[:, :, ::-1], lambda x: x.swapaxes(1, 2)]
    turns += [lambda x, quarters=quarters: np.rot90(x, quarters, (1, 2)) for quarters in (1, 2, 3)]
    return port.subject.size > 0 and port.on_bytes.append(pick(rng, *turns))


def layout(port, rng):
    def planar(x):
        return (x.transpose(0, 3, 1, 2) if port.subject.size else x.swapaxes(1, 2)).reshape(x.shape)

    def interleaved(x):
        return x.reshape(len(x), 3, *x.shape[1:3]).transpose(0, 2, 3, 1)

    change = pick(rng, planar, interleaved) if port.subject.size else planar
    return port.subject.output != "tensor" and port.on_values.append(change)


def resize(port, rng):
    choices = [{"crop": rng.uniform(0.6, 0.82)}]
    if "imagenet" in port.subject.data:
        choices += [{"method": "NEAREST"}, {"fit": "stretch"}, {"fit": "letterbox", "pad": int(rng.integers(256))}]
    return port.subject.size > 0 and port.loading.update(pick(rng, *choices))


def normalization(port, rng):
    subject = port.subject
    gain, shift = np.exp(rng.uniform(0.3, 0.8) * pick(rng, -1, 1)), rng.uniform(-0.15, 0.15) * 255 * subject.gain
    choices = [lambda x: x * gain + shift]
    if subject.size:
        mean, std = rng.uniform(-40, 40, 3) * subject.gain, rng.uniform(0.7, 1.5, 3)
        usual = [(1, 0), (1 / 255, 0), (1 / 127.5, -1)]
        other = pick(rng, *(scaling for scaling in usual if scaling != (subject.gain, subject.offset)))
        choices += [lambda x: (x - mean) / std, lambda x: (x - subject.offset) / subject.gain * other[0] + other[1]]
    port.on_values.append(pick(rng, *choices))


def input_dtype(port, rng):
    def signed(x):
        return np.rint(x).astype(np.uint8).view(np.int8).astype(np.float32)

    return port.subject.output != "tensor" and port.on_bytes.append(pick(rng, signed, lambda x: signed(x) + 128))


def clipping(port, rng):
    low, high = rng.uniform(0.1, 0.3), rng.uniform(0.55, 0.8)
    if rng.random() < 0.5:
        port.on_values.append(lambda x: np.clip(x, *np.quantile(x[:, ::3], [low, high])))
    elif port.subject.output == "probabilities":
        port.on_outputs.append(lambda y: np.minimum(y, np.quantile(y.max(axis=1), low) * high))
    else:
        port.on_outputs.append(lambda y: np.clip(y, *np.quantile(y, [low, high])))


def frame_shift(port, rng):
    lag = int(rng.integers(1, 6)) * pick(rng, -1, 1)
    port.on_outputs.append(lambda y: y[np.clip(np.arange(len(y)) + lag, 0, len(y) - 1)])


def stuck_output(port, rng):
    share = pick(rng, 0, rng.uniform(0.2, 0.8), rng.uniform(0.2, 0.8))
    port.on_outputs.append(lambda y: y[np.minimum(np.arange(len(y)), int(share * len(y)))])


def batch_position(port, rng):
    period = int(rng.integers(2, 9 if port.subject.output != "tensor" else 5))
    kind, slot = rng.integers(3), rng.integers(period)

    def change(y):
        index = np.arange(len(y))
        if kind == 0:
            return y[index - index % period]
        wrong = index % period != 0 if kind == 1 else index % period == slot
        return np.where(wrong[:, None], 0 if kind == 1 else rng.permutation(y), y)

    port.on_outputs.append(change)


def output_scale(port, rng):
    gain, offset = np.exp(rng.uniform(0.4, 5.5) * pick(rng, -1, 1)), pick(rng, 0, rng.uniform(-3, 3))
    port.on_outputs.append(lambda y: (y + offset) * gain)


def output_dtype(port, rng):
    if port.device.output["dtype"] != np.float32:
        other = np.uint8 if port.device.output["dtype"] == np.int8 else np.int8
        return port.on_raw.append(lambda q: q.view(other))
    choices = [np.ndarray.byteswap, lambda y: y.view(np.int32).astype(np.float64)]
    return port.on_outputs.append(pick(rng, *choices, lambda y: y.astype(np.float16).view(np.uint16).astype("f")))


def softmax(port, rng):
    def again(y):
        return np.exp(y) / np.exp(y).sum(axis=1, keepdims=True)

    def missing(y):
        return np.log(np.maximum(y, 1e-9)) + rng.uniform(2, 9, (len(y), 1))

    return port.subject.output == "probabilities" and port.on_outputs.append(pick(rng, again, missing))


def class_offset(port, rng):
    choices = [lambda y: np.pad(y, ((0, 0), (1, 0))), lambda y: y[:, 1:], lambda y: np.roll(y, pick(rng, -1, 1, 2), 1)]
    has_classes = port.subject.output != "tensor" and port.device.output["shape"][-1] > 2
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
    port.on_outputs.append(lambda y: np.where(rng.random((len(y), 1)) < 0.7, rng.permutation(y), y))


ON_INPUTS = (channel_order, orientation, layout, resize, normalization, input_dtype)
FAULTS = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        *ON_INPUTS,
        *(clipping, frame_shift, stuck_output, batch_position, output_scale, output_dtype, softmax, class_offset),
    )
}
UNEXPLAINABLE = (scrambled_patch, mixed_outputs)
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
