"""The second kernel: chroma upsampling and color conversion. A thread stores 4 pixels as 3 words."""

from cupyx import jit

from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.families.jpeg import arithmetic
from dalideg.kernels.gpu import THREADS, compile_device_module, device_rawkernel, int32, rawkernel
from dalideg.kernels.jpeg_decoder import jobs, layout

color = compile_device_module(arithmetic)
device_layout = compile_device_module(layout)


@device_rawkernel
def get_mcu_stride(sampling: int) -> int:
    """Return the size of a decoded MCU in bytes."""
    return 64 * device_layout.count_blocks(sampling)[1]


@device_rawkernel
def load_chroma_sample(samples: Memory, origin: int, row_stride: int, sampling: int, y: int, x: int) -> int:
    offset = (y >> 3) * row_stride + (y & 7) * 8 + (x >> 3) * get_mcu_stride(sampling) + (x & 7)
    return int32(samples[origin + offset])


@device_rawkernel
def load_chroma(
    samples: Memory, origin: int, row_stride: int, sampling: int, height: int, width: int, y: int, x: int
) -> int:
    """Return the upsampled value at pixel (y, x) of the component whose block (0, 0) is at `origin`."""
    y_shift, x_shift = device_layout.get_chroma_shifts(sampling)
    near_y = y >> y_shift
    near_x = x >> x_shift
    near = load_chroma_sample(samples, origin, row_stride, sampling, near_y, near_x)
    if sampling == layout.YCC_444:
        return near
    is_smooth = color.is_chroma_interpolated(width) if x_shift == 1 else 1
    far_y = color.get_chroma_neighbor(y, (height + 1) >> 1, is_smooth) if y_shift == 1 else y
    far_x = color.get_chroma_neighbor(x, (width + 1) >> 1, is_smooth) if x_shift == 1 else x
    far = load_chroma_sample(samples, origin, row_stride, sampling, far_y, far_x)
    if sampling != layout.YCC_420:
        return (color.blend_chroma(near, far) + 1 + ((x if x_shift == 1 else y) & 1)) >> 2
    return color.upsample_chroma(
        color.blend_chroma(near, load_chroma_sample(samples, origin, row_stride, sampling, far_y, near_x)),
        color.blend_chroma(load_chroma_sample(samples, origin, row_stride, sampling, near_y, far_x), far),
        x & 1,
    )


@device_rawkernel
def load_pixel(
    samples: Memory, origin: int, row_stride: int, sampling: int, height: int, width: int, y: int, x: int
) -> int:
    """Return pixel (y, x) as `red | green << 8 | blue << 16`.

    MCU (0, 0) would be at byte `origin` of `samples`, and MCU rows are `row_stride` bytes apart.
    """
    y_shift, x_shift = device_layout.get_chroma_shifts(sampling)
    row_offset = (y >> (3 + y_shift)) * row_stride + ((y >> 3) & y_shift) * (64 << x_shift) + (y & 7) * 8
    column_offset = (x >> (3 + x_shift)) * get_mcu_stride(sampling) + ((x >> 3) & x_shift) * 64 + (x & 7)
    luma = int32(samples[origin + (row_offset + column_offset)])
    if sampling == layout.GRAY:
        return luma * 0x010101
    cb_origin = origin + 64 * device_layout.count_blocks(sampling)[0]
    cb = load_chroma(samples, cb_origin, row_stride, sampling, height, width, y, x)
    cr = load_chroma(samples, cb_origin + 64, row_stride, sampling, height, width, y, x)
    red, green, blue = color.ycbcr_to_rgb(luma, cb, cr)
    return red | green << 8 | blue << 16


@device_rawkernel
def convert_tile(samples: Memory, plan: Memory, output: Memory, job: int, sampling: int) -> None:
    mcu_stride = get_mcu_stride(sampling)
    row_stride = int32(plan[job + jobs.MCU_COLUMNS]) * mcu_stride
    skipped_bytes = plan[job + jobs.MCU_TOP] * row_stride + plan[job + jobs.MCU_LEFT] * mcu_stride
    origin = 64 * plan[job + jobs.FIRST_BLOCK] - skipped_bytes
    height = int32(plan[job + jobs.HEIGHT])
    width = int32(plan[job + jobs.WIDTH])
    origin_y = int32(plan[job + jobs.ORIGIN_Y])
    origin_x = int32(plan[job + jobs.ORIGIN_X])
    row_step = int32(plan[job + jobs.ROW_STEP])
    column_step = int32(plan[job + jobs.COLUMN_STEP])
    is_transposed = int32(plan[job + jobs.IS_TRANSPOSED])
    crop_height = int32(plan[job + jobs.CROP_HEIGHT])
    crop_width = int32(plan[job + jobs.CROP_WIDTH])
    first_word = 3 * plan[job + jobs.FIRST_QUAD]

    start = (int32(jit.blockIdx.x) - int32(plan[job + jobs.FIRST_TILE])) * jobs.TILE_QUADS
    stop = min(start + jobs.TILE_QUADS, (crop_height * crop_width + 3) >> 2)
    for quad in range(start + int32(jit.threadIdx.x), stop, THREADS):
        row = 4 * quad // crop_width
        column = 4 * quad - row * crop_width
        previous = 0
        for index in jit.range(4, unroll=True):
            down = row_step * min(row, crop_height - 1)  # the last quad may extend beyond the crop
            across = column_step * column
            y = origin_y + (across if is_transposed == 1 else down)
            x = origin_x + (down if is_transposed == 1 else across)
            pixel = load_pixel(samples, origin, row_stride, sampling, height, width, y, x)
            if index > 0:
                word = previous >> (8 * index - 8) | pixel << (32 - 8 * index)
                output[first_word + (3 * quad + index - 1)] = word
            previous = pixel
            row += int32(column + 1 == crop_width)
            column = 0 if column + 1 == crop_width else column + 1


@rawkernel
def convert_to_rgb(samples: Memory, plan: Memory, output: Memory, tiles_offset: int) -> None:
    job = int32(plan[tiles_offset + int32(jit.blockIdx.x)]) * jobs.JOB_COLUMNS
    sampling = int32(plan[job + jobs.SAMPLING])
    # A constant argument lets the compiler specialize the loop for the two most common samplings.
    if sampling == layout.YCC_444:
        convert_tile(samples, plan, output, job, layout.YCC_444)
    elif sampling == layout.YCC_420:
        convert_tile(samples, plan, output, job, layout.YCC_420)
    else:
        convert_tile(samples, plan, output, job, sampling)
