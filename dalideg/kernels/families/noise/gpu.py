"""Noise on a GPU, which needs no first pass."""

from dalideg.kernels import layout
from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.families.noise import arithmetic
from dalideg.kernels.gpu import compile_device_module, device_rawkernel, get_source_offset, int32

ops = compile_device_module(arithmetic)


def get_scratch_size(height: int, width: int) -> int:
    return 0


@device_rawkernel
def compute_noise_offset(
    plan: Memory, row: int, levels: Memory, level: int, normals: Memory, pixel_index: int, channel: int
) -> int:
    """Return the noise to add to one channel of one pixel."""
    value_index = pixel_index if levels[level + layout.MONO] != 0 else 3 * pixel_index + channel
    key_low = ops.derive_stream_key(plan[row + layout.KEY_LOW], levels[level + layout.STREAM])
    key_high = ops.derive_stream_key(plan[row + layout.KEY_HIGH], levels[level + layout.STREAM])
    pair = ops.random_uint32(key_low, key_high, value_index >> 1)
    random_bits = (int32(pair) >> (16 * (value_index & 1))) & 0xFFFF
    if levels[level + layout.FAMILY] == layout.GAUSSIAN:
        return ops.compute_gaussian_offset(int32(normals[random_bits]), levels[level + layout.AMOUNT])
    return ops.compute_impulse_offset(random_bits, levels[level + layout.AMOUNT])


@device_rawkernel
def compute_pixel(
    images: Memory,
    plan: Memory,
    row: int,
    levels: Memory,
    level: int,
    normals: Memory,
    scratch: Memory,
    scratch_uint16: Memory,
    start: int,
    y: int,
    x: int,
    height: int,
    width: int,
) -> tuple[int, int, int]:
    """Return the degraded RGB value of pixel (y, x)."""
    offset = get_source_offset(plan, row, y, x, height, width)
    red = compute_noise_offset(plan, row, levels, level, normals, y * width + x, 0)
    green = compute_noise_offset(plan, row, levels, level, normals, y * width + x, 1)
    blue = compute_noise_offset(plan, row, levels, level, normals, y * width + x, 2)
    return (
        ops.add_offset(int32(images[offset]), red),
        ops.add_offset(int32(images[offset + 1]), green),
        ops.add_offset(int32(images[offset + 2]), blue),
    )
