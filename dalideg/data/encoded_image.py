"""Parse the header of an encoded image, select its decoder, and decode it on the host."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dalideg.base.errors import InputError
from dalideg.engines.pixels import MAX_PIXELS

# Decoder ids. DALI matches Pillow on intact, opaque 8-bit JPEG and PNG files.
UNREAD, PILLOW, DALI_JPEG, DALI_PNG = range(4)

# Pillow registers these formats, but they need an external program or are not images.
_EXCLUDED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# Formats that need a Pillow plugin. They are indexed as samples, so that none is skipped silently.
_PLUGIN_EXTENSIONS = ".heic .heif .hif .avif .jxl .jxr .exr .hdr .dcm .dng .cr2 .cr3 .nef .arw .orf .raf .rw2"
_MIN_GRAY_LEVELS = 32
_PNG_END = b"IEND\xaeB`\x82"
_PNG_DEPTH_OFFSET = 24
_PNG_TAGS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")  # these may follow the pixels


class DecodeError(InputError, OSError):
    """A file that does not yield an image. As an OSError, it shares a handler with read failures."""

    def __init__(self, reason: str, path: str | None = None) -> None:
        super().__init__(reason if path is None else f"bad image {path}: {reason}")
        self.reason = reason
        self.path = path


def get_error_message(error: Exception) -> str:
    """Return the cause of a read or decode failure, without the file's path."""
    return error.reason if isinstance(error, DecodeError) else getattr(error, "strerror", None) or str(error)


def _list_formats() -> list[str]:
    Image.init()
    return _sort_formats(len(Image.ID))  # a plug-in may be registered at any time


@cache
def _sort_formats(_format_count: int) -> list[str]:
    supported = [name for name in Image.ID if name not in _EXCLUDED_FORMATS]
    return sorted(supported, key=lambda name: name not in ("JPEG", "PNG"))


def get_image_extensions() -> frozenset[str]:
    formats = _list_formats()
    supported = [extension for extension, name in Image.registered_extensions().items() if name in formats]
    return frozenset([*supported, *_PLUGIN_EXTENSIONS.split()])


def open_image(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_list_formats())
    except UnidentifiedImageError as error:
        raise DecodeError("it is not an image format that Pillow can open; save it as JPEG or PNG") from error
    except Image.DecompressionBombError as error:
        raise DecodeError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's plug-ins raise many exception types
        raise DecodeError(str(error)) from error


@dataclass(frozen=True)
class EncodedImage:
    encoded: bytes
    size: tuple[int, int]  # height and width after EXIF orientation
    orientation: int
    decoder: int

    @classmethod
    def from_bytes(cls, encoded: bytes) -> "EncodedImage":
        """Parse the header of `encoded` without decoding its pixels."""
        image = open_image(io.BytesIO(encoded))
        if image.width * image.height > MAX_PIXELS:
            raise DecodeError(f"it is {image.width} x {image.height}, and the limit is {MAX_PIXELS:,} pixels")
        orientation = _read_orientation(image, encoded)
        is_transposed = orientation >= 5 and image.format != "TIFF"  # Pillow orients TIFF sizes
        return cls(
            encoded,
            image.size if is_transposed else image.size[::-1],
            orientation,
            _select_decoder(image, encoded),
        )

    def decode(self) -> np.ndarray:
        """Return oriented RGB pixels on the host. Raise DecodeError even for recoverable corruption."""
        if self.decoder == DALI_JPEG:
            pixels = decode_jpeg_strictly(self.encoded)
            if pixels is not None:
                return apply_orientation(pixels, self.orientation)
        image = open_image(io.BytesIO(self.encoded))
        if image.format in ("JPEG", "MPO") and self.decoder != DALI_JPEG:
            decode_jpeg_strictly(self.encoded)
        return convert_to_rgb(image, exif_transpose=True)


def convert_to_rgb(
    image: Image.Image, exif_transpose: bool = False, window: tuple[float, float] | None = None
) -> np.ndarray:
    """Return uint8 (H, W, 3) pixels. `window` is the value range of a 16-bit or float image."""
    try:
        white = _read_white_level(image)
        image.load()
        if exif_transpose:
            # This transposes the pixels first, and may then fail to rewrite malformed EXIF data.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
            gray = _apply_window(values, *window) if window else _scale_to_white(values, white)
            return np.repeat(gray[..., None], 3, axis=2)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except Exception as error:
        raise DecodeError(str(error)) from error


def read_image_size(content: bytes | np.ndarray) -> tuple[int, int]:
    return EncodedImage.from_bytes(content).size if isinstance(content, bytes) else content.shape[:2]


def decode_content(content: bytes | np.ndarray) -> np.ndarray:
    return EncodedImage.from_bytes(content).decode() if isinstance(content, bytes) else content


def _select_decoder(image: Image.Image, encoded: bytes) -> int:
    if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
        return DALI_JPEG
    is_opaque = image.mode in ("RGB", "L", "P") and not image.has_transparency_data
    if image.format == "PNG" and is_opaque and encoded.endswith(_PNG_END) and encoded[_PNG_DEPTH_OFFSET] <= 8:
        return DALI_PNG
    return PILLOW


def _read_orientation(image: Image.Image, encoded: bytes) -> int:
    """Return the EXIF orientation, or 1 if it is absent or malformed."""
    if image.format == "PNG" and not any(tag in encoded for tag in _PNG_TAGS):
        return 1  # getexif would decode the whole file
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def apply_orientation(pixels: Any, orientation: int) -> Any:
    """Flip and transpose an (H, W, 3) array or tensor according to the EXIF `orientation`."""
    if orientation == 1:
        return pixels
    axes = {2: [1], 3: [0, 1], 4: [0], 5: [], 6: [1], 7: [0, 1], 8: [0]}[orientation]
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if isinstance(pixels, np.ndarray):
        return np.ascontiguousarray(np.flip(pixels, tuple(axes)))
    return pixels.flip(axes).contiguous()


def decode_jpeg_strictly(encoded: bytes) -> np.ndarray | None:
    """Decode a JPEG. Raise DecodeError for lost data, and return None for other libjpeg errors."""
    import simplejpeg

    try:
        return simplejpeg.decode_jpeg(encoded, strict=True)
    except ValueError as error:
        # simplejpeg raises ValueError for every libjpeg warning, so only the message identifies data loss.
        if "Corrupt JPEG data" in str(error) and not _is_padding(str(error), encoded):
            raise DecodeError(f"its JPEG data is damaged ({error})") from error
        return None


def _is_padding(warning: str, encoded: bytes) -> bool:
    """Return whether the extraneous bytes in `warning` are camera padding: short, or one repeated value."""
    skipped = re.search(r"(\d+) extraneous bytes before marker 0x(\w+)", warning)
    if skipped is None:
        return False
    count = int(skipped[1])
    end = encoded.rfind(b"\xff\xd9")
    return count <= 16 or skipped[2] != "d9" or len(set(encoded[end - count : end])) == 1


def _read_white_level(image: Any) -> int | None:
    if image.format != "TIFF" or not image.mode.startswith("I"):
        return None
    (bits,) = np.ravel(image.tag_v2.get(ExifTags.Base.BitsPerSample, 16))
    (max_value,) = np.ravel(image.tag_v2.get(ExifTags.Base.MaxSampleValue, 0))
    # Some writers store the image's maximum in MaxSampleValue, which is not a white level.
    is_depth = max_value >= 255 and (int(max_value) + 1).bit_count() == 1
    return int(max_value) if is_depth else 2 ** int(bits) - 1 if bits < 16 else None


def _apply_window(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if np.isnan(values).any():
        raise ValueError("some of its values are NaN")
    return np.rint((values.astype(np.float64).clip(low, high) - low) * (255 / (high - low))).astype(np.uint8)


def _scale_to_white(values: np.ndarray, declared_white: int | None) -> np.ndarray:
    """Scale 16-bit or float gray values to 8 bits. Raise ValueError if too little contrast remains."""
    white = declared_white or (1 if values.dtype.kind == "f" else 65535)
    low, high = values.min(), values.max()
    advice = "set the value range with --intensity_window LOW,HIGH"
    if not (low >= 0 and high <= white):
        raise ValueError(
            f"its {values.dtype} values are not within 0 to {white}, so its white is unknown; {advice}"
        )
    if declared_white is None and white == 65535 and 0 < high < 4096:
        raise ValueError(
            f"it has 16 bits and no value above {high}, so it may be dark or have only 12 bits "
            f"or fewer; {advice}"
        )
    gray = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    level_count = np.count_nonzero(np.bincount(gray.ravel()))
    if white in (1, 65535) and level_count < _MIN_GRAY_LEVELS and len(np.unique(values)) > 4 * level_count:
        raise ValueError(
            f"its values, {low} to {high}, would become only {level_count} gray levels; {advice}"
        )
    return gray
