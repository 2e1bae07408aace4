"""Image files, decoded to one shape as a viewer would show them."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from margrave.core.errors import InputError
from margrave.core.progress import progress
from margrave.data.found import is_hidden
from margrave.data.limits import MAX_IMAGE_PIXELS, check_shape
from margrave.data.storage import reading, store

# Pillow knows more formats, but it hands some, such as PostScript, to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".ppm", ".pgm", ".pbm"}
SURVEYED = 2000
LARGEST_SIDE_KEPT = 256
LARGEST_SIDE_CHOSEN = 64
TURNED_SIDEWAYS = (5, 6, 7, 8)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_under(folder: Path) -> list[Path]:
    """List the files at any depth in order, hidden ones apart."""
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        files += (Path(parent, name) for name in sorted(names) if not is_hidden(name))
    return files


def survey(paths: Sequence[Path], size: Sequence[int] | None) -> tuple[tuple[int, ...], bool]:
    """Return the shape to decode to, and whether some image has more than 8 bits a value.

    ``size`` is (height, width) or (channels, height, width); a sample decides what it leaves open.
    """
    sizes, modes = [], set()
    for path in paths[:: -(-len(paths) // SURVEYED)]:
        with _opened(path) as image:
            # A PNG may keep its orientation after its pixels; looking there would decode it.
            exif = Image.Image.getexif(image)
            turned = exif.get(ExifTags.Base.Orientation) in TURNED_SIDEWAYS
            sideways = turned and image.format != "TIFF"  # A TIFF reports its upright size.
            sizes.append(image.size if sideways else image.size[::-1])
            modes.add(image.mode)
    grey = all(_is_deep(mode) or mode in ("1", "L", "LA") for mode in modes)
    shape = (1 if grey else 3, *(size or _common_size(sizes)))[-3:]
    return shape, any(map(_is_deep, modes))


def read_images(paths: Sequence[Path], shape: Sequence[int], *, deep: bool) -> Tensor:
    """Decode to ``(len(paths), *shape)``: bytes, or if ``deep`` floats in [0, 1]."""
    if shape[0] not in (1, 3):
        raise InputError(f"Image files give 1 or 3 channels, not the shape {tuple(shape)}.")
    check_shape((len(paths), *shape), paths[0].parent)

    def decoded() -> Iterator[np.ndarray]:
        with progress("Decoding images", len(paths)) as advance:
            for path in paths:
                yield _decode(path, shape, deep)[None]
                advance(1)

    with reading(paths[0].parent, "images"):
        return store(decoded(), (len(paths), *shape), np.float32 if deep else np.uint8, paths)


def _common_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    ((size, count),) = Counter(sizes).most_common(1)
    if 2 * count > len(sizes) and max(size) <= LARGEST_SIDE_KEPT:
        return size
    side = min(median_low(map(min, sizes)), LARGEST_SIDE_CHOSEN)
    return side, side


def _is_deep(mode: str) -> bool:
    return mode[0] in "IF"


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more pixels than the limit of {MAX_IMAGE_PIXELS:,}. Scale it down."
    # Given a name, Pillow would map the file, which scrambles a rotated TIFF.
    with reading(path, "an image"), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            image = Image.open(file, formats=FORMATS)
        except Image.DecompressionBombError:
            raise InputError(too_large) from None
        except Image.UnidentifiedImageError:
            raise InputError(f"{path} is damaged, or is none of {', '.join(FORMATS)}.") from None
        with image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InputError(too_large)
            yield image


def _decode(path: Path, shape: Sequence[int], deep: bool) -> np.ndarray:
    channels, height, width = shape
    with _opened(path) as image:
        image.draft(None, (2 * max(height, width),) * 2)  # A large JPEG decodes at a fraction.
        ImageOps.exif_transpose(image, in_place=True)
        if _is_deep(image.mode):
            pixels = _deep_pixels(image, (width, height), path)
            pixels = pixels if deep else (pixels * 255).round()
        else:
            pixels = _byte_pixels(image, (width, height), "L" if channels == 1 else "RGB")
            pixels = pixels / np.float32(255) if deep else pixels
    return np.broadcast_to(np.atleast_3d(pixels).transpose(2, 0, 1), shape)


def _fitted(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scale to cover ``size``, and crop what is left over on both sides."""
    return image if image.size == size else ImageOps.fit(image, size, Image.Resampling.BILINEAR)


def _byte_pixels(image: Image.Image, size: tuple[int, int], mode: str) -> np.ndarray:
    if image.has_transparency_data:
        front = _fitted(image if image.mode == "RGBA" else image.convert("RGBA"), size)
        image = Image.alpha_composite(Image.new("RGBA", size, "white"), front)
    return np.asarray(_fitted(image if image.mode == mode else image.convert(mode), size))


def _deep_pixels(image: Image.Image, size: tuple[int, int], path: Path) -> np.ndarray:
    brightest = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32)
    if not (values.min() >= 0 and values.max() <= brightest):
        raise InputError(f"{path} has pixel values outside 0 to {brightest}. Save it with 16 bits.")
    return (np.asarray(_fitted(Image.fromarray(values), size)) / brightest).clip(0, 1)
