"""Seeded drawings of one colored shape among clutter and noise.

The shipped models were trained on these: after changing how they look, run `scripts/train_demo_model.py`.
"""

import colorsys
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from xcheck.samples import CLASSES

IMAGE_SIZE = 48
DEFAULT_SEED = 0

# Pillow draws without antialiasing, so draw large and shrink.
_OVERSAMPLING = 2
_CANVAS_SIZE = IMAGE_SIZE * _OVERSAMPLING

# Swapping red and blue channels moves every one of these far away, so BGR input ruins all classes.
_HUE_DEGREES = {"blue": 225.0, "red": 0.0, "yellow": 52.0}
# Wide enough that red and yellow meet in orange, which keeps a model unsure of some frames.
_HUE_SPREAD_DEGREES = 14.0

_Color = tuple[int, int, int]


def _regular_outline(corners: int, radius: float) -> list[complex]:
    angles = (math.tau * corner / corners for corner in range(corners))
    return [radius * complex(math.cos(angle), math.sin(angle)) for angle in angles]


# Points in the complex plane, so that one product scales and rotates. Areas are alike, so size is no clue.
_OUTLINES = {
    "circle": _regular_outline(24, 1.0),
    "cross": [point * 1j**turn for turn in range(4) for point in (1.2 - 0.4j, 1.2 + 0.4j, 0.4 + 0.4j)],
    "square": _regular_outline(4, 1.25),
    "triangle": _regular_outline(3, 1.45),
}


def write_images(folder: Path, count: int, seed: int = DEFAULT_SEED) -> None:
    """Write `count` drawings as `folder/<class name>/<number>.png`, with the classes balanced."""
    if count < 0:
        raise ValueError(f"cannot draw {count} images")
    # Even a class without images needs its folder, or the later classes would get the wrong indices.
    for class_name in CLASSES:
        (folder / class_name).mkdir(parents=True, exist_ok=True)
    for number, (image, class_index) in enumerate(draw_images(count, seed)):
        image.save(folder / CLASSES[class_index] / f"{number:04d}.png", compress_level=1)


def draw_images(count: int, seed: int = DEFAULT_SEED) -> Iterator[tuple[Image.Image, int]]:
    """Yield RGB drawings with their class indices, cycling through the classes. A larger count only adds more."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        class_index = number % len(CLASSES)
        yield _draw_image(CLASSES[class_index], rng), class_index


def _draw_image(class_name: str, rng: np.random.Generator) -> Image.Image:
    color, shape = class_name.split("-")
    canvas = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), _muted_color(rng))
    pen = ImageDraw.Draw(canvas)
    _draw_patches(pen, rng, count=4)
    _draw_lines(pen, rng, count=2)
    _draw_shape(pen, rng, color, shape)
    _draw_lines(pen, rng, count=int(rng.integers(3)))
    return _add_noise(canvas.reduce(_OVERSAMPLING), rng)


def _draw_patches(pen: ImageDraw.ImageDraw, rng: np.random.Generator, count: int) -> None:
    for _ in range(count):
        pen.polygon(rng.uniform(-0.2 * _CANVAS_SIZE, 1.2 * _CANVAS_SIZE, 6).tolist(), fill=_muted_color(rng))


def _draw_lines(pen: ImageDraw.ImageDraw, rng: np.random.Generator, count: int) -> None:
    for _ in range(count):
        color = _rgb(rng.random(), rng.uniform(0.0, 0.8), rng.uniform(0.2, 1.0))
        pen.line(rng.uniform(0, _CANVAS_SIZE, 4).tolist(), fill=color, width=int(rng.integers(2, 5)))


def _draw_shape(pen: ImageDraw.ImageDraw, rng: np.random.Generator, color: str, shape: str) -> None:
    center = complex(*rng.uniform(0.33, 0.67, 2)) * _CANVAS_SIZE
    angle = rng.uniform(0, math.tau)
    transform = rng.uniform(0.11, 0.24) * _CANVAS_SIZE * complex(math.cos(angle), math.sin(angle))
    points = [center + transform * point for point in _OUTLINES[shape]]
    hue = rng.normal(_HUE_DEGREES[color], _HUE_SPREAD_DEGREES) / 360 % 1
    fill = _rgb(hue, rng.uniform(0.55, 1.0), rng.uniform(0.6, 1.0))
    pen.polygon([(point.real, point.imag) for point in points], fill=fill)


def _add_noise(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image, dtype=np.float32)
    noisy = pixels + rng.uniform(8, 32) * rng.standard_normal(pixels.shape, dtype=np.float32)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


def _muted_color(rng: np.random.Generator) -> _Color:
    return _rgb(rng.random(), rng.uniform(0.0, 0.35), rng.uniform(0.15, 0.85))


def _rgb(hue: float, saturation: float, value: float) -> _Color:
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)
