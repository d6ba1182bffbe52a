"""Primitives for stages. Floats are only multiplied, divided and square-rooted, so no FMA can alter them."""

from math import sqrt

from dalideg.kernels.arithmetic import Memory, clamp, float32, int32
from dalideg.kernels.families.noise.arithmetic import random_uint32
from dalideg.kernels.stages.constants import (
    KEY_HIGH,
    KEY_LOW,
    MIRROR,
    OUT,
    REFLECT,
    SOURCE,
    SOURCE_WIDTH,
    WIDTH,
)

Pixel = tuple[int, int, int]


def read_pixel(image: Memory, start: int, index: int) -> Pixel:
    """Return the RGB values of pixel `index` of the image at offset `start`."""
    offset = start + 3 * index
    return int32(image[offset]), int32(image[offset + 1]), int32(image[offset + 2])


def write_pixel(image: Memory, start: int, index: int, red: int, green: int, blue: int) -> None:
    """Store the RGB values of pixel `index` of the image at offset `start`."""
    offset = start + 3 * index
    store_value(image, offset, red)
    store_value(image, offset + 1, green)
    store_value(image, offset + 2, blue)


def store_value(memory: Memory, index: int, value: int) -> None:
    """Store `value` at `index`, keeping the low bits if the element type is narrower."""
    memory[index] = value


def any_lane(mask: int) -> bool:
    """Return whether any lane of `mask` is nonzero."""
    return mask != 0


def read_source_pixel(source: Memory, sample: Memory, y: int, x: int) -> Pixel:
    """Return the RGB values of pixel (y, x) of the sample's source image."""
    return read_pixel(source, sample[SOURCE], y * sample[SOURCE_WIDTH] + x)


def write_output_pixel(out: Memory, sample: Memory, y: int, x: int, red: int, green: int, blue: int) -> None:
    """Clamp the RGB values to 0..255 and store them at (y, x) of the sample's output."""
    write_pixel(
        out, sample[OUT], y * sample[WIDTH] + x, clamp(red, 0, 255), clamp(green, 0, 255), clamp(blue, 0, 255)
    )


def read_source_value(source: Memory, sample: Memory, y: int, x: int) -> int:
    """Return the value at (y, x) of the sample's single-channel source."""
    return int32(source[sample[SOURCE] + y * sample[SOURCE_WIDTH] + x])


def write_output_value(out: Memory, sample: Memory, y: int, x: int, value: int) -> None:
    """Store `value` at (y, x) of the sample's output."""
    store_value(out, sample[OUT] + y * sample[WIDTH] + x, value)


def multiply_divide(value: int, numerator: int, denominator: int) -> int:
    """Return value * numerator / denominator, truncated. It is exact while the product is below 2**24."""
    return int32(float32(value) * float32(numerator) / float32(denominator))


def integer_sqrt(value: int) -> int:
    return int32(sqrt(float32(value)))


def absolute_value(value: int) -> int:
    return max(value, 0 - value)


def greater_mask(value: int, limit: int) -> int:
    """Return -1 (all bits set) if value > limit, and else 0."""
    return (limit - value) >> 31


def select_by_mask(mask: int, if_set: int, if_clear: int) -> int:
    """Return `if_set` where `mask` is -1, and `if_clear` where it is 0."""
    return if_clear ^ ((if_set ^ if_clear) & mask)


def map_border_index(index: int, size: int, border: int) -> int:
    """Map a possibly out-of-range `index` into range(size), according to the border mode."""
    if border != MIRROR and border != REFLECT:
        return clamp(index, 0, size - 1)
    repeats_edge = int32(border == REFLECT)
    period = max(2 * (size - 1 + repeats_edge), 1)
    distance = max(index, 0 - repeats_edge - index)
    remainder = distance - period * multiply_divide(distance, 1, period)
    return min(remainder, period - repeats_edge - remainder)


def random_uint16(sample: Memory, counter: int) -> int:
    """Return a uniform integer in [0, 65536), as a function of the sample's key and `counter`."""
    return int32(random_uint32(sample[KEY_LOW], sample[KEY_HIGH], counter) >> 16)
