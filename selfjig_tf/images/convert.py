"""From any supported image to bytes that the graph decodes. It imports no TensorFlow, so the client uses it too."""

import hashlib
import io
import os
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import ImageError, SelfJigError
from .formats import HEADER_BYTES, PNG_BIT_DEPTH_OFFSET, TIFF_MAGICS, describe_unsupported, identify_unsupported_format
from .memory import DECODE_BUDGET, estimate_decode_bytes
from .rasters import Raster
from .validation import (
    JPEG_MAGIC,
    MAX_BYTES,
    MAX_INTERMEDIATE_SIDE,
    MAX_PIXELS,
    MAX_SIZE,
    PNG_MAGIC,
    TOO_MANY_BYTES,
    TOO_MANY_PIXELS,
    SampleFormat,
)

# A file's path, a file's bytes, or pixels.
ImageSource = str | os.PathLike[str] | bytes | np.ndarray
# A function, because a client has to ask its server, and only images of high depth or with many bands need it.
GetSampleFormat = Callable[[], SampleFormat]

# An explicit list, because Pillow would also pass PostScript to Ghostscript.
_PILLOW_FORMATS = ("PNG", "TIFF", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "PPM", "JPEG2000")
_PILLOW_BYTES_PER_PIXEL = 12
_JPEG2000_CODESTREAM, _JPEG2000_PRECISION_OFFSET = b"\xff\x4f\xff\x51", 42
_STRIP_PIXELS = 2**21
# EXIF orientation -> the transposition that undoes it
_TRANSPOSITIONS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))


def get_source_name(source: ImageSource, index: int) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"image {index}"


def to_source(image: Any) -> ImageSource:
    """A PIL image as upright pixels, a tensor as an array or bytes, and a source unchanged."""
    if isinstance(image, str | os.PathLike | bytes | np.ndarray):
        return image
    if isinstance(image, Image.Image):
        image = _apply_orientation(image, _read_orientation(image))
        return np.asarray(image if image.mode.startswith(("I", "F")) else _convert_to_rgb(image))
    if hasattr(image, "__array__"):
        array = np.asarray(image)
        return array if array.ndim else array.item()
    raise SelfJigError(f"An image must be a path, bytes, a PIL image or an array. Received: {type(image).__name__}")


def read_source(source: ImageSource) -> bytes | np.ndarray:
    """A file's bytes, or an array's pixels as [H, W, bands]."""
    source = to_source(source)
    if isinstance(source, np.ndarray):
        if source.dtype.kind not in "iuf" or source.ndim not in (2, 3) or not source.size:
            raise ImageError(
                f"an array must be numeric, [H, W] or [H, W, bands]. Received: {source.dtype} {source.shape}"
            )
        # NumPy's default integer types do not indicate a bit depth.
        is_8_bit = source.dtype in (np.int32, np.int64) and source.min() >= 0 and source.max() <= 255
        return np.ascontiguousarray(np.atleast_3d(source), np.uint8 if is_8_bit else None)
    if isinstance(source, bytes):
        return source
    try:
        status = os.stat(source)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("not a file")
        if status.st_size > MAX_BYTES:
            raise ImageError(TOO_MANY_BYTES)
        return Path(source).read_bytes()
    except OSError as error:
        raise ImageError(error.strerror or str(error)) from error


def compute_digest(content: bytes | np.ndarray) -> bytes:
    """Of a result of `read_source`."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    digest = hashlib.sha256(str(content.shape).encode() + content.dtype.str.encode() * (content.dtype != np.uint8))
    digest.update(content.data)
    return digest.digest()


def truncate_digests(digests: Iterable[bytes]) -> np.ndarray:
    """uint64 [N]: the keys that identify images by content."""
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<u8")


def compute_keys(sources: Iterable[ImageSource]) -> np.ndarray:
    return truncate_digests(compute_digest(read_source(source)) for source in sources)


def encode_for_graph(source: ImageSource, get_sample_format: GetSampleFormat) -> bytes:
    """JPEG and PNG files unchanged, and anything else as an 8-bit PNG. Raises ImageError."""
    content = read_source(source)
    if isinstance(content, bytes):
        if len(content) > MAX_BYTES:
            raise ImageError(TOO_MANY_BYTES)
        if not content.startswith(PNG_MAGIC) and (format_name := identify_unsupported_format(content)):
            raise ImageError(describe_unsupported(format_name))
        if content.startswith((JPEG_MAGIC, PNG_MAGIC)):
            return content
    buffer = io.BytesIO()
    Image.fromarray(convert_to_pixels(content, get_sample_format)).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def convert_to_pixels(
    content: bytes | np.ndarray,
    get_sample_format: GetSampleFormat,
    min_jpeg_side: int = MAX_SIZE,
    min_side: int = MAX_SIZE,
) -> np.ndarray:
    """uint8 [H, W, 3] from a result of `read_source`. A file is box-filtered to no less than `min_side` per side.

    A JPEG file is decoded at a reduced scale, to no less than `min_jpeg_side`.
    """
    if isinstance(content, np.ndarray) and content.dtype == np.uint8 and content.shape[2] == 3:
        return content
    with open_image(content, get_sample_format, min_jpeg_side) as (image, orientation):
        if isinstance(image, Raster):
            sample_format = get_sample_format() if image.is_high_depth else SampleFormat()
            (height, width), value_range = image.values.shape[:2], image.select_range(sample_format)
        else:
            width, height = image.size
        factors = [max(1, min(width, height) // min_side, side // MAX_INTERMEDIATE_SIDE) for side in (width, height)]
        row_count, strips = factors[1] * max(1, _STRIP_PIXELS // (width * factors[1])), []
        for top in range(0, height, row_count):  # in strips, so that the whole image is never copied
            if isinstance(image, Raster):
                values = image.scale_rows(slice(top, top + row_count), value_range, sample_format.ignores_outliers)
                strip = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
            else:
                strip = image.crop((0, top, width, min(top + row_count, height)))
            strips.append(np.asarray(_convert_to_rgb(strip).reduce((factors[0], factors[1]))))
    return np.asarray(_apply_orientation(Image.fromarray(np.concatenate(strips)), orientation))


@contextmanager
def open_image(
    content: bytes | np.ndarray, get_sample_format: GetSampleFormat, min_jpeg_side: int = MAX_SIZE
) -> Iterator[tuple[Raster | Image.Image, int]]:
    """The decoded image and its EXIF orientation, within the decode budget. Raises ImageError."""
    try:
        with ExitStack() as stack:
            yield _decode_content(content, get_sample_format, min_jpeg_side, stack)
    except SelfJigError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(TOO_MANY_PIXELS) from error
    except UnidentifiedImageError as error:
        raise ImageError("not an image in a known format" if len(content) else "the file is empty") from error
    except Exception as error:  # the decoders raise a dozen types on damaged files
        raise ImageError(f"damaged image ({str(error).strip() or type(error).__name__})") from error


def is_image_file(path: str) -> bool:
    """Whether the file's header is that of an image, supported or not, whatever its name."""
    _configure_pillow()
    try:
        with open(path, "rb") as file:
            header = file.read(HEADER_BYTES)
            if not header.startswith((JPEG_MAGIC, PNG_MAGIC, *TIFF_MAGICS)) and not identify_unsupported_format(header):
                Image.open(file, formats=_PILLOW_FORMATS)
    except Exception as error:  # text can match the start of a header, and then fails in many ways
        return isinstance(error, Image.DecompressionBombError)
    return True


def _decode_content(
    content: bytes | np.ndarray, get_sample_format: GetSampleFormat, min_jpeg_side: int, stack: ExitStack
) -> tuple[Raster | Image.Image, int]:
    if isinstance(content, np.ndarray):
        bands = get_sample_format().bands if content.shape[2] > 3 else None
        return Raster.select_bands(content, bands, has_alpha=content.dtype == np.uint8), 1
    if content.startswith(TIFF_MAGICS):
        from .tiff import read_tiff  # its imports would delay every command

        if tiff := read_tiff(content, get_sample_format(), stack):
            return tiff
    _configure_pillow()
    formats = ["JPEG"] if content.startswith(JPEG_MAGIC) else _PILLOW_FORMATS
    image = stack.enter_context(Image.open(io.BytesIO(content), formats=formats))
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(TOO_MANY_PIXELS)
    image.draft(None, (min_jpeg_side, min_jpeg_side))
    if (values := _decode_16_bit_color(image, content, stack)) is not None:
        return Raster.select_bands(np.atleast_3d(values), None, has_alpha=True), _read_orientation(image)
    stack.enter_context(DECODE_BUDGET.reserve(image.width * image.height * _PILLOW_BYTES_PER_PIXEL))
    image.load()
    return Raster(np.atleast_3d(image)) if image.mode.startswith(("I", "F")) else image, _read_orientation(image)


def _decode_16_bit_color(image: Any, content: bytes, stack: ExitStack) -> np.ndarray | None:
    """The samples of a 16-bit file of which Pillow would keep the upper 8 bits. A 12-bit camera leaves those dark."""
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0][::3] == ("ppm", ("RGB", 65535)):
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, image.tile[0].offset)
        return values.reshape(image.height, image.width, 3).astype(np.uint16)
    if image.format == "PNG" and content[PNG_BIT_DEPTH_OFFSET] == 16:
        codec, byte_count = "png", estimate_decode_bytes(content)
    elif image.format == "JPEG2000" and image.mode in ("RGB", "RGBA") and _read_jpeg2000_precision(content) == 16:
        codec, byte_count = "jpeg2k", image.width * image.height * 2 * _PILLOW_BYTES_PER_PIXEL
    else:
        return None
    import imagecodecs

    stack.enter_context(DECODE_BUDGET.reserve(byte_count))
    return getattr(imagecodecs, f"{codec}_decode")(content)


def _read_jpeg2000_precision(content: bytes) -> int:
    return content[content.index(_JPEG2000_CODESTREAM) + _JPEG2000_PRECISION_OFFSET] + 1


@cache
def _configure_pillow() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def _read_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers ignore a malformed EXIF block
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Transparency is composited over white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
