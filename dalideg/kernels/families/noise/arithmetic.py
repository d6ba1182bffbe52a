"""Noise formulas. A keyed hash of its index gives each channel value 16 random bits."""

from dalideg.kernels.arithmetic import clamp, descale, int32, uint32
from dalideg.kernels.layout import NORMAL_BITS, SIGMA_BITS


def derive_stream_key(key: int, stream: int) -> int:
    """Mix a stream index into one 32-bit half of a key."""
    return int32(uint32(key) ^ (uint32(stream) * uint32(0x85EBCA6B)))


def random_uint32(key_low: int, key_high: int, counter: int) -> int:
    """Hash `counter` to 32 bits: the low 16 for value 2 * counter, and the high 16 for the next value."""
    bits = uint32(counter) * uint32(0x9E3779B1) + uint32(key_low)
    bits = ((bits ^ (bits >> 16)) * uint32(0x7FEB352D)) ^ uint32(key_high)
    bits = (bits ^ (bits >> 15)) * uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def compute_gaussian_offset(normal: int, sigma: int) -> int:
    """Multiply a fixed-point standard normal value by a fixed-point sigma, and round to an integer."""
    return descale(normal * sigma, NORMAL_BITS + SIGMA_BITS)


def compute_impulse_offset(random_bits: int, threshold: int) -> int:
    """Return -255 for the `threshold` lowest values of `random_bits`, 255 for as many highest, else 0."""
    return (((65535 - threshold - random_bits) >> 31) & 255) - (((random_bits - threshold) >> 31) & 255)


def add_offset(pixel: int, offset: int) -> int:
    return clamp(pixel + offset, 0, 255)
