"""Image files to 8-bit pixels of the size that a model wants."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from xcheck.datasets.preprocess import Preprocess
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_IMAGE_PIXELS
from xcheck.records.tensors import Array

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}

# MAX_IMAGE_PIXELS is the limit here, and Pillow's lower one would only add noise.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode(content: bytes, label: str) -> Image.Image:
    """The image as stored, in any mode. A cut file is an error, never a half-gray frame."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError:
        raise InputError(f"{label} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:
        cause = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {label}: {cause}. Replace it, or take it out of the data.") from None
    return image


def to_pixels(image: Image.Image, size: tuple[int, int] | None, channels: int, preprocess: Preprocess) -> Array:
    """Height x width x channels, uint8, in RGB order. `size` is (width, height), or None to keep the image's."""
    if preprocess.exif == "apply":
        image = ImageOps.exif_transpose(image)
    image = _convert(image, _MODES[channels])
    pixels = np.asarray(_fit(image, size or image.size, preprocess))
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
    method = Image.Resampling["BOX" if preprocess.resize == "area" else preprocess.resize.upper()]
    if preprocess.fit != "letterbox":
        return image.resize(size, method)
    zoom = min(size[0] / width, size[1] / height)
    inner = (max(1, round(width * zoom)), max(1, round(height * zoom)))
    canvas = Image.new(image.mode, size, (preprocess.pad,) * len(image.getbands()))
    canvas.paste(image.resize(inner, method), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2))
    return canvas
