"""Image files to 8-bit pixels of the size that a model wants."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from xcheck.datasets.preprocess import OPENCV, Preprocess
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_IMAGE_PIXELS
from xcheck.records.tensors import Array
from xcheck.records.truth import Size, Window

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_Crop = tuple[int, int, int, int]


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


def image_size(path: Path, *, applies_exif: bool) -> Size:
    """From its header alone."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            is_turned = applies_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if is_turned else image.size
    except Exception as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace it, or take it out of the data.") from None


def shown_window(image: Size, size: Size | None, preprocess: Preprocess) -> tuple[Size, Window]:
    """The size of what `to_pixels` makes of such an image, and which part of the image that shows."""
    if preprocess.short_side:
        resized, size, crop = _short_side_crop(image, preprocess.short_side, size, preprocess.resize)
        return size, Window(*crop).rescaled(resized, image)
    size = size or image
    left, top, right, bottom = _central_crop(image, size, preprocess)
    if preprocess.fit != "letterbox":
        return size, Window(left, top, right, bottom)
    # One zoom for both sides, though each was rounded to whole pixels: YOLO's own evaluation undoes it so.
    zoom, _, (x, y) = _letterbox((right - left, bottom - top), size)
    return size, Window(left - x / zoom, top - y / zoom, left + (size[0] - x) / zoom, top + (size[1] - y) / zoom)


def to_pixels(image: Image.Image, size: tuple[int, int] | None, channels: int, preprocess: Preprocess) -> Array:
    """Height x width x channels, uint8, in RGB order. `size` is (width, height), or None to keep the image's."""
    if preprocess.exif == "apply":
        image = ImageOps.exif_transpose(image)
    image = _convert(image, _MODES[channels])
    if preprocess.short_side:
        resized, _, crop = _short_side_crop(image.size, preprocess.short_side, size, preprocess.resize)
        image = _resize(image, resized, preprocess.resize).crop(crop)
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


def _fit(image: Image.Image, size: Size, preprocess: Preprocess) -> Image.Image:
    crop = _central_crop(image.size, size, preprocess)
    if crop != (0, 0, *image.size):
        image = image.crop(crop)
    if preprocess.fit != "letterbox":
        return _resize(image, size, preprocess.resize)
    _, inner, corner = _letterbox(image.size, size)
    canvas = Image.new(image.mode, size, (preprocess.pad,) * len(image.getbands()))
    canvas.paste(_resize(image, inner, preprocess.resize), corner)
    return canvas


def _central_crop(image: Size, size: Size, preprocess: Preprocess) -> _Crop:
    kept: tuple[float, float] = image
    if preprocess.fit == "crop":
        zoom = min(image[0] / size[0], image[1] / size[1])
        kept = (size[0] * zoom, size[1] * zoom)
    width, height = (max(1, int(side * preprocess.crop + 1e-6)) for side in kept)
    left, top = (image[0] - width) // 2, (image[1] - height) // 2
    return left, top, left + width, top + height


def _letterbox(image: Size, size: Size) -> tuple[float, Size, tuple[int, int]]:
    """The zoom, the image's size between the bars, and its corner."""
    zoom = min(size[0] / image[0], size[1] / image[1])
    inner = (max(1, round(image[0] * zoom)), max(1, round(image[1] * zoom)))
    return zoom, inner, ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2)


def _short_side_crop(image: Size, short_side: int, size: Size | None, method: str) -> tuple[Size, Size, _Crop]:
    """The image's size once resized, the size of the crop, and where that lies."""
    width, height = (short_side * side // min(image) for side in image)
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
    return (width, height), size, (left, top, left + size[0], top + size[1])


def _resize(image: Image.Image, size: tuple[int, int], method: str) -> Image.Image:
    if not method.startswith(OPENCV):
        return image.resize(size, Image.Resampling["BOX" if method == "area" else method.upper()])
    import cv2

    interpolation = getattr(cv2, f"INTER_{method.removeprefix(OPENCV).upper()}")
    return Image.fromarray(cv2.resize(np.asarray(image), size, interpolation=interpolation))
