"""Image files to 8-bit pixels of the size that a model wants."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from xcheck.datasets.preprocess import OPENCV, Preprocess
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_IMAGE_PIXELS
from xcheck.records.tensors import Array

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def decode(content: bytes, label: str) -> Image.Image:
    """The image as stored, in any mode. A cut file is an error, never a half-gray frame."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError:
        raise InputError(f"{label} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {label}: {cause}. Replace it, or take it out of the data.") from error
    return image


def to_pixels(image: Image.Image, size: tuple[int, int] | None, channels: int, preprocess: Preprocess) -> Array:
    """Height x width x channels, uint8, in RGB order. `size` is (width, height), or None to keep the image's."""
    if preprocess.exif == "apply":
        image = ImageOps.exif_transpose(image)
    image = _convert(image, _MODES[channels])
    if preprocess.short_side:
        image = _resize_and_crop(image, preprocess.short_side, size, preprocess.resize)
    else:
        image = _fit(image, size or image.size, preprocess)
    pixels = np.asarray(image)
    return pixels.reshape(*pixels.shape[:2], channels)


def _convert(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit gray, which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _fit(image: Image.Image, size: tuple[int, int], preprocess: Preprocess) -> Image.Image:
    kept: tuple[float, float] = image.size
    if preprocess.fit == "crop":
        zoom = min(image.width / size[0], image.height / size[1])
        kept = (size[0] * zoom, size[1] * zoom)
    width, height = (max(1, int(side * preprocess.crop + 1e-6)) for side in kept)
    if (width, height) != image.size:
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    if preprocess.fit != "letterbox":
        return _resize(image, size, preprocess.resize)
    zoom = min(size[0] / width, size[1] / height)
    inner = (max(1, round(width * zoom)), max(1, round(height * zoom)))
    canvas = Image.new(image.mode, size, (preprocess.pad,) * len(image.getbands()))
    canvas.paste(_resize(image, inner, preprocess.resize), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2))
    return canvas


def _resize_and_crop(image: Image.Image, short_side: int, size: tuple[int, int] | None, method: str) -> Image.Image:
    width, height = (short_side * side // min(image.size) for side in image.size)
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(f"short-side={short_side} makes an image of {width}x{height} pixels. Use fit=crop instead.")
    size = size or (width, height)
    if size[0] > width or size[1] > height:
        raise InputError(
            f"short-side={short_side} makes an image of {width}x{height} pixels, from which {size[0]}x{size[1]} "
            f"cannot be cropped. Raise it to {max(size)} or more."
        )
    # Of an odd margin, MLPerf's OpenCV code rounds half down, and torchvision to even.
    whole = int if method.startswith(OPENCV) else round
    left, top = whole((width - size[0]) / 2), whole((height - size[1]) / 2)
    return _resize(image, (width, height), method).crop((left, top, left + size[0], top + size[1]))


def _resize(image: Image.Image, size: tuple[int, int], method: str) -> Image.Image:
    if not method.startswith(OPENCV):
        return image.resize(size, Image.Resampling["BOX" if method == "area" else method.upper()])
    import cv2

    interpolation = getattr(cv2, f"INTER_{method.removeprefix(OPENCV).upper()}")
    return Image.fromarray(cv2.resize(np.asarray(image), size, interpolation=interpolation))
