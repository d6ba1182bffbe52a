"""The indexed JPEG decoder, against Pillow. The emulator checks the bounds of every access on the GPU."""

import io
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from dalideg.data.encoded_image import EncodedImage
from dalideg.data.jpeg_indexes import build_oriented_indexes
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.jpeg_decoder import index, layout, scan
from dalideg.kernels.jpeg_decoder.index import build_indexes, read_headers
from dalideg.kernels.jpeg_decoder.status import Status

SAMPLINGS = ["4:4:4", "4:2:2", "4:4:0", "4:2:0", "gray"]  # in the order of `layout.SAMPLING` values
SOF0, DHT, DQT, SOS, EOI = b"\xff\xc0", b"\xff\xc4", b"\xff\xdb", b"\xff\xda", b"\xff\xd9"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], ids=["emulated", "cuda"])
def decode(request, monkeypatch):
    """Return a function that decodes the valid files of a result of `index_files` to NumPy arrays."""
    from dalideg.kernels.jpeg_decoder.gpu import decode_files

    if request.param == "cpu":
        monkeypatch.setattr("dalideg.kernels.gpu.launch", request.getfixturevalue("emulator").launch)

    def decode_valid_files(indexed, regions=None):
        is_valid = indexed.statuses == Status.OK
        data = torch.from_numpy(indexed.data).to(request.param)
        images = decode_files(data, indexed.offsets[is_valid], indexed.headers[is_valid], regions)
        return [image.cpu().numpy() for image in images]

    return decode_valid_files


def replace_bytes(file, marker, offset, content):
    """Overwrite `file` at `offset` bytes after the start of the first `marker`."""
    start = file.index(marker) + offset
    return file[:start] + bytes(content) + file[start + len(content) :]


def encode_pixels(pixels, sampling="4:2:0", mode="RGB", **options):
    if sampling == "4:4:0":  # Pillow cannot write it, but a 4:2:2 file of the transposed size has its MCUs
        file = encode_pixels(pixels.swapaxes(0, 1), "4:2:2", **options)
        size = np.array(pixels.shape[:2], ">u2").tobytes()
        return replace_bytes(replace_bytes(file, SOF0, 5, size), SOF0, 11, [0x12])
    output = io.BytesIO()
    image = Image.fromarray(pixels).convert("L" if sampling == "gray" else mode)
    image.save(output, "JPEG", subsampling=sampling.replace("gray", "4:4:4"), **options)
    return output.getvalue()


def generate_pixels(rng, height, width):
    """Return uniform noise, saturated noise or a gradient, which exercise different symbols."""
    noise = rng.integers(0, 256, (height, width, 3))
    gradient = np.indices((height, width, 3)).T.dot(rng.integers(-40, 40, 3)).T // 8 + noise[0, 0]
    return (noise, noise // 128 * 255, gradient)[rng.integers(3)].astype(np.uint8)


def generate_file(rng, sampling, height, width):
    options = {
        "quality": int(rng.choice([1, 20, 75, 90, 100])),
        "restart_marker_blocks": int(rng.choice([0, 0, 0, 1, 2, 3, 7])),
    }
    # Pillow's buffer is too small for optimized tables with much noise.
    optimize = bool(rng.integers(2) and height * width < 10_000)
    return encode_pixels(generate_pixels(rng, height, width), sampling, optimize=optimize, **options)


def index_files(files, **options):
    statuses, indexes = build_indexes(ByteBatch.from_items(files), **options)
    batch = ByteBatch.from_items([*files, *indexes])
    return SimpleNamespace(
        data=batch.flat,
        offsets=batch.starts.reshape(2, -1).T.copy(),
        headers=read_headers(batch[len(files) :]),
        statuses=statuses,
        indexes=indexes.flat,
    )


def decode_with_pillow(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def assert_images_equal(actual, expected):
    for number, (image, reference) in enumerate(zip(actual, expected, strict=True)):
        assert np.array_equal(image, reference), f"image {number} of shape {reference.shape} differs"


def generate_mutations(seed, count):
    rng = np.random.default_rng(seed)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    originals = [generate_file(rng, sampling, *rng.integers(1, 34, 2)) for sampling in SAMPLINGS * 4]
    originals.append(encode_pixels(generate_pixels(rng, 9, 9), exif=exif, xmp=b"<x/>", comment=b"text"))
    mutations = []
    for _ in range(count):
        file = bytearray(originals[rng.integers(len(originals))])
        low, high = ((0, file.index(SOS) + 14), (file.index(SOS), len(file)))[rng.integers(2)]
        offset = rng.integers(low, high)
        match rng.integers(6):
            case 0 | 1:
                file[offset] ^= 1 << int(rng.integers(8))
            case 2:
                file[offset] = int(rng.choice([0, 1, 0xFF, rng.integers(256)]))
            case 3:
                del file[offset : offset + rng.integers(1, 4)]
            case 4:
                file[offset:offset] = rng.bytes(int(rng.integers(1, 30)))
            case 5:
                del file[offset:]
        mutations.append(bytes(file))
    return mutations


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_whole_images_equal_pillow_at_every_small_size(decode, sampling):
    rng = np.random.default_rng(0)
    sides = [1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 18, 33]
    files = [generate_file(rng, sampling, height, width) for height in sides for width in sides]
    indexed = index_files(files)
    assert (indexed.headers[:, layout.SAMPLING] == SAMPLINGS.index(sampling)).all()
    assert_images_equal(decode(indexed), map(decode_with_pillow, files))


@pytest.mark.parametrize("segment_width", [16, 48, 64])
def test_crops_of_a_mixed_batch_equal_pillow(decode, segment_width):
    rng = np.random.default_rng(segment_width)
    sizes = np.array([*rng.integers(1, 150, (40, 2)), *[(270, 300)] * 5])
    files = [generate_file(rng, sampling, *size) for sampling, size in zip(SAMPLINGS * 9, sizes, strict=True)]
    indexed = index_files(files, segment_width=segment_width)
    references = [decode_with_pillow(file) for file in files]
    assert_images_equal(decode(indexed), references)
    for alignment in (1, 1, 8, 16, 16):  # a crop on an MCU boundary needs chroma from the adjacent MCU
        starts = rng.integers(0, sizes) // alignment * alignment
        stops = np.minimum(-(-rng.integers(starts + 1, sizes + 1) // alignment) * alignment, sizes)
        regions = np.column_stack([starts, stops])
        expected = [
            image[top:bottom, left:right]
            for image, (top, left, bottom, right) in zip(references, regions, strict=True)
        ]
        assert_images_equal(decode(indexed, regions), expected)


def test_unusual_but_valid_files_equal_pillow(decode):
    pixels = generate_pixels(np.random.default_rng(1), 30, 41)
    file = encode_pixels(pixels)
    files = [
        replace_bytes(encode_pixels(pixels, "gray"), SOF0, 11, [0x22]),
        encode_pixels(pixels, qtables=[[300] * 64, [5] * 64, [9] * 64]),
        file.replace(DQT, b"\xff\xff" + DQT, 1),
        file[:-2] + b"\0\0\xff" + EOI,
        file + b"trailing data",
        file[:2] + file[file.index(DQT) :],
    ]
    assert_images_equal(decode(index_files(files)), map(decode_with_pillow, files))


def test_amplified_coefficients_equal_pillow_or_are_unsupported(decode):
    rng = np.random.default_rng(8)
    files = []
    for step in rng.integers(8, 200, 1500):
        rows, columns = rng.choice([-1, 1], (2, 8))
        block = 128 + 31 * np.outer(rows if step % 2 else np.ones(8), columns)  # a norm of 248
        pixels = np.repeat(block[..., None], 3, axis=2).astype(np.uint8)
        files.append(replace_bytes(encode_pixels(pixels, "gray", qtables=[[8] * 64]), DQT, 5, [step] * 64))
    indexed = index_files(files)
    assert set(indexed.statuses) == {Status.OK, Status.UNSUPPORTED_COEFFICIENTS}
    accepted = [files[number] for number in np.flatnonzero(indexed.statuses == Status.OK)]
    assert_images_equal(decode(indexed), map(decode_with_pillow, accepted))


def test_status_names_the_reason_for_each_rejected_file():
    pixels = np.random.default_rng(2).integers(0, 256, (40, 40, 3), np.uint8)
    file = encode_pixels(pixels, quality=95)
    cases = [
        (b"", Status.UNSUPPORTED_FORMAT),
        (encode_pixels(pixels, progressive=True), Status.UNSUPPORTED_PROCESS),
        (replace_bytes(file, SOF0, 4, [12]), Status.UNSUPPORTED_PROCESS),
        (encode_pixels(pixels, mode="CMYK"), Status.UNSUPPORTED_COLOR_SPACE),
        (encode_pixels(pixels, "4:4:4", keep_rgb=True), Status.UNSUPPORTED_COLOR_SPACE),
        (replace_bytes(file, SOF0, 11, [0x41]), Status.UNSUPPORTED_SAMPLING),
        (replace_bytes(file, SOF0, 5, [200, 0, 200, 0]), Status.UNSUPPORTED_SIZE),
        (file[: file.index(DHT)] + file[file.index(SOS) :], Status.UNSUPPORTED_TABLES),
        (file[:-2] + bytes(range(40)) + EOI, Status.UNSUPPORTED_MARKERS),
        (replace_bytes(file, DQT, 5, [255] * 64), Status.UNSUPPORTED_COEFFICIENTS),
        (file[:100], Status.TRUNCATED_HEADER),
        (replace_bytes(file, DQT, 2, [0, 1]), Status.INVALID_MARKER_LENGTH),
        (replace_bytes(file, SOF0, 9, [2]), Status.INVALID_FRAME_HEADER),
        (replace_bytes(file, SOS, 4, [2]), Status.INVALID_SCAN_HEADER),
        (replace_bytes(file, DQT, 4, [4]), Status.INVALID_QUANTIZATION_TABLE),
        (replace_bytes(file, DHT, 5, [2, 1, 3]), Status.INVALID_HUFFMAN_TABLE),
        (replace_bytes(file, SOS, 14, b"\xff\0" * 4), Status.INVALID_HUFFMAN_CODE),
        (
            encode_pixels(pixels, restart_marker_blocks=1).replace(b"\xff\xd1", b"\xff\xd2"),
            Status.INVALID_RESTART_MARKER,
        ),
        (file[:-50] + EOI, Status.TRUNCATED_SCAN),
        (file, Status.OK),
    ]
    indexed = index_files([content for content, _ in cases])
    assert [Status(status) for status in indexed.statuses] == [expected for _, expected in cases]


@pytest.mark.parametrize("endianness", "<>")
def test_header_reports_possible_exif_and_xmp_orientations(endianness):
    pixels = np.zeros((8, 8, 3), np.uint8)
    options = [{}, {"xmp": b"<x/>"}]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian = endianness
        exif.update({ExifTags.Base.Make: "camera", ExifTags.Base.Orientation: orientation})
        options.append({"exif": exif})
    options += [{"xmp": b'<x tiff:Orientation="6"/>'}, {"exif": exif.tobytes()[:20]}]
    indexed = index_files([encode_pixels(pixels, **each) for each in options])
    assert indexed.headers[:, layout.ORIENTATION].tolist() == [1] * 3 + [layout.UNKNOWN_ORIENTATION] * 9


def test_oriented_crops_equal_pillow(decode):
    rng = np.random.default_rng(9)
    files = []
    for number in range(40):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 1 + number % 8
        pixels = generate_pixels(rng, *rng.integers(2, 90, 2))
        files.append(encode_pixels(pixels, SAMPLINGS[number % 5], exif=exif))
    indexed = index_files(files)
    indexed.headers = read_headers(build_oriented_indexes(ByteBatch.from_items(files)))
    references = [
        np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")) for file in files
    ]
    assert_images_equal(decode(indexed), references)
    sizes = np.array([image.shape[:2] for image in references])
    starts = rng.integers(0, sizes)
    regions = np.column_stack([starts, rng.integers(starts + 1, sizes + 1)])
    expected = [
        image[top:bottom, left:right]
        for image, (top, left, bottom, right) in zip(references, regions, strict=True)
    ]
    assert_images_equal(decode(indexed, regions), expected)


def test_mutated_files_are_rejected_or_equal_pillow(decode):
    files = generate_mutations(seed=3, count=3000)
    indexed = index_files(files)
    indexed.headers[:, layout.ORIENTATION] = 1
    accepted = [file for file, status in zip(files, indexed.statuses, strict=True) if status == Status.OK]
    assert len(accepted) > 300 and len(Counter(indexed.statuses)) > 12
    assert_images_equal(decode(indexed), map(decode_with_pillow, accepted))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
def test_accepted_mutations_pass_the_strict_host_decode():
    files = generate_mutations(seed=4, count=3000)
    indexed = index_files(files)
    for number in np.flatnonzero(indexed.statuses == Status.OK):
        size = indexed.headers[number, [layout.HEIGHT, layout.WIDTH]]
        assert sorted(EncodedImage.from_bytes(files[number]).decode().shape[:2]) == sorted(size)


def test_index_pass_stays_in_bounds_on_mutated_files(monkeypatch):
    """Without compilation NumPy checks each index, against a view of one file or one index."""
    files = generate_mutations(seed=5, count=150)
    expected = index_files(files)
    monkeypatch.setattr(scan, "get_pointer", lambda array, offset: array[offset:])
    for name in ("_parse_files", "_index_files"):
        monkeypatch.setattr(index, name, getattr(index, name).py_func)
    actual = index_files(files)
    assert np.array_equal(actual.statuses, expected.statuses) and np.array_equal(
        actual.indexes, expected.indexes
    )


def test_damaged_files_and_indexes_stay_in_bounds_and_leave_other_images_intact(decode):
    rng = np.random.default_rng(6)
    files = [generate_file(rng, sampling, 40, 90) for sampling in SAMPLINGS * 8]
    indexed = index_files(files)
    lengths = indexed.headers[:, [layout.FILE_BYTES, layout.INDEX_BYTES]]
    for offset, length in zip(indexed.offsets[1::2].ravel(), lengths[1::2].ravel(), strict=True):
        item = indexed.data[offset : offset + length]
        is_damaged = rng.random(length) < rng.choice([0, 0.01, 0.2, 1])
        item[is_damaged] = rng.integers(rng.choice([0, 255]), 256, is_damaged.sum())
    assert_images_equal(decode(indexed)[::2], map(decode_with_pillow, files[::2]))


def test_empty_batch_gives_no_images(decode):
    assert decode(index_files([])) == []


@pytest.mark.parametrize("region", [[0, 0, 11, 20], [0, -1, 10, 20], [5, 0, 5, 20]])
def test_invalid_region_raises_value_error(decode, region):
    with pytest.raises(ValueError, match="image 0 is invalid"):
        decode(index_files([encode_pixels(np.zeros((10, 20, 3), np.uint8))]), np.array([region]))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (layout.VERSION, 0),
        (layout.FILE_BYTES, 1 << 20),
        (layout.INDEX_BYTES, 64),
        (layout.HEIGHT, 60_000),
        (layout.SAMPLING, 5),
        (layout.ORIENTATION, 0),
        (layout.RESTART_INTERVAL, -1),
        (layout.SEGMENT_MCUS, 0),
    ],
)
def test_invalid_header_raises_value_error(decode, column, value):
    indexed = index_files([encode_pixels(np.zeros((10, 20, 3), np.uint8))])
    indexed.headers[0, column] = value
    with pytest.raises(ValueError, match="image 0 is invalid"):
        decode(indexed)
