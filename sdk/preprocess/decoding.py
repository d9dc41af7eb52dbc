"""Opening and decoding an image file with Pillow, within a limit on memory."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import os
import stat
from typing import IO, Any

from PIL import (
    ExifTags,
    Image,
    JpegImagePlugin,  # noqa: F401  (it registers its reader)
    PngImagePlugin,
    TiffImagePlugin,
)

from sdk._util.files import UNREAD_SUFFIXES
from sdk.errors import ImageError

MAX_PIXELS = 250_000_000
MAX_DECODE_BYTES = 1_000_000_000

# A fixed list, because some of Pillow's other readers run programs: EPS starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
# Peak bytes for each pixel, of the decoders that keep buffers beside Pillow's own four.
_BYTES_PER_PIXEL = {"WEBP": 17, "AVIF": 17, "HEIF": 17, "JPEG2000": 25}
_MAX_TIFF_PIXELS = 170_000_000  # Pillow's TIFF reader applies a limit of its own, just above
_MAX_READ_BYTES = 50_000_000
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"

_has_own_limit = contextvars.ContextVar("has own pixel limit", default=False)
_pillows_check = Image._decompression_bomb_check


def _check_unless_ours(*args: Any, **kwargs: Any) -> None:
    if not _has_own_limit.get():
        _pillows_check(*args, **kwargs)


# Pillow 13 applies its limit as it reads a JPEG's header. Raising that limit would raise it for
# the whole application, so it is passed over only within `identify`. `check_size` follows that.
Image._decompression_bomb_check = _check_unless_ours


def open_file(path: str | os.PathLike[str], stack: contextlib.ExitStack) -> IO[bytes]:
    name = os.fspath(path)
    if (suffix := os.path.splitext(name)[1].lower()) in UNREAD_SUFFIXES:
        # By name, since a RAW file is a TIFF, of which Pillow would read only the preview.
        raise ImageError(name, f"{suffix} files are not read; convert it to JPEG or PNG")
    try:
        mode = os.stat(path).st_mode
    except ValueError as error:
        raise ImageError(name, f"no file can have this name ({error})") from error
    if not stat.S_ISREG(mode):  # opening a named pipe would hang
        raise ImageError(name, "not a file; pass the path of one image")
    return stack.enter_context(open(path, "rb"))


def read_file(path: str) -> bytes | None:
    """A file's bytes. None for one so large that it is better decoded from the disk."""
    with contextlib.ExitStack() as stack:
        file = open_file(path, stack)
        return file.read() if os.fstat(file.fileno()).st_size <= _MAX_READ_BYTES else None


def identify(file: IO[bytes], name: str) -> Image.Image:
    """`Image.open` without its process-wide pixel limit, which refuses 200-megapixel photos."""
    prefix = file.read(16)
    if not prefix.startswith(_JPEG_START):
        _register_other_readers()
    if not prefix:
        raise ImageError(name, "the file is empty")
    for format_name in _FORMATS:
        reader, accepts = Image.OPEN.get(format_name, (None, None))
        if reader and accepts and accepts(prefix) is True:
            file.seek(0)
            own_limit = _has_own_limit.set(format_name == "JPEG")
            try:
                return reader(file, "")
            except Image.DecompressionBombError as error:
                raise ImageError(name, f"too large; reduce it first ({error})") from error
            except SyntaxError as error:  # or the wrong reader: AVIF and HEIF share a signature
                if "pixel mode" in str(error):
                    cause = "its kind of TIFF pixel is not read; save it with 8 or 16-bit integers"
                    raise ImageError(name, cause) from error
            finally:
                _has_own_limit.reset(own_limit)
    if prefix[8:12] in _HEIF_BRANDS and "HEIF" not in Image.OPEN:
        raise ImageError(name, "HEIC needs the heif extra: pip install pillow-heif")
    raise ImageError(name, f"not an image, or its header is damaged (read: {', '.join(_FORMATS)})")


def check_size(size: tuple[int, int], name: str, limit: int = MAX_PIXELS) -> None:
    width, height = size
    if width * height == 0:
        raise ImageError(name, f"the image is {width} x {height}: it has no pixels")
    if width * height > limit:
        kind = " for this kind of file" * (limit < MAX_PIXELS)
        raise ImageError(
            name,
            f"{width} x {height} is past the limit of {limit:,} pixels{kind}; reduce it first",
        )


def pixel_limit(image: Any) -> int:
    """The most pixels that an opened file of this kind decodes within `MAX_DECODE_BYTES`."""
    cost: float = _BYTES_PER_PIXEL.get(image.format, 4)
    if image.format in ("JPEG", "MPO") and image.info.get("progressive"):
        samples = [across * down for _, across, down, _ in image.layer]
        cost = 2 * sum(samples) / max(samples) + 1  # it holds every coefficient
    elif image.format == "TIFF":
        tags = image.tag_v2
        rows = tags.get(TiffImagePlugin.TILELENGTH) or tags.get(TiffImagePlugin.ROWSPERSTRIP)
        share = min((rows or image.height) / image.height, 1)
        cost += sum(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) / 4 * share  # a strip, twice
        cost += 4 * (tags.get(ExifTags.Base.Orientation, 1) != 1)  # it is turned as it loads
        cost = max(cost, MAX_DECODE_BYTES / _MAX_TIFF_PIXELS)
    return min(int(round(MAX_DECODE_BYTES / cost, -7)), MAX_PIXELS)


def with_end_marker(file: IO[bytes]) -> IO[bytes] | None:
    """A JPEG that lacks only its end marker, with one. None if libjpeg finds pixels missing."""
    import simplejpeg

    file.seek(0)
    data = file.read() + _JPEG_END
    try:
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=True)
    except ValueError:
        return None
    return io.BytesIO(data)


def orientation(image: Image.Image) -> int:
    """The EXIF orientation. A block that cannot be parsed says nothing, as in a viewer."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # its parser raises anything from struct.error to SyntaxError
        return 1
    return value if isinstance(value, int) else 1


@functools.cache
def _register_other_readers() -> None:
    """They take longer to import than a photo takes to decode."""
    Image.init()
    # Editors write megabytes of history into one chunk. Pillow's limit on them all still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
