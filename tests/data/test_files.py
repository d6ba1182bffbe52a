"""Unusual files decode to Pillow's oriented pixels, and bad files are reported by path."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from references import generate_images, save_class_directories

from dalideg import Augment, InputError, Loader
from dalideg.cli import main
from dalideg.data.encoded_image import DecodeError, EncodedImage
from dalideg.data.readers import open_data
from dalideg.loading.cache import ImageCache

PHOTO = Image.fromarray(generate_images(1, 37, 50)[0])


def encode_image(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def decode_files(tmp_path, files, device):
    (tmp_path / "a").mkdir()
    for index, content in enumerate(files):
        (tmp_path / "a" / f"{index:03}.JPG").write_bytes(content)
    source = ImageCache(open_data(tmp_path).split(), torch.device(device), cache_gb=0)
    # The second read takes the fast path.
    first, second = (
        [
            torch.as_tensor(np.array(image) if device == "cpu" else image).cpu().numpy()
            for image in batch.images
        ]
        for batch in source.iterate_decoded([np.arange(len(files))] * 2)
    )
    (third,) = source.iterate_decoded([np.arange(len(files))])
    for one, other, last in zip(first, second, third.images, strict=True):
        np.testing.assert_array_equal(one, other)
        np.testing.assert_array_equal(one, last if device == "cpu" else last.cpu())
    return first


def test_unusual_files_decode_to_pillows_oriented_pixels(tmp_path, device):
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    files = [
        *(encode_image(PHOTO.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")),
        *(encode_image(PHOTO.convert(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGBA")),
        *(encode_image(PHOTO, kind) for kind in ("GIF", "BMP", "TIFF", "WEBP", "PPM", "TGA")),
        *(
            encode_image(PHOTO, kind, exif=make_exif(orientation))
            for kind in ("JPEG", "PNG", "WEBP", "TIFF")
            for orientation in range(1, 9)
        ),
        encode_image(PHOTO, "JPEG", progressive=True),
        encode_image(PHOTO, "JPEG", subsampling=0, keep_rgb=True),
        encode_image(PHOTO, "JPEG", xmp=xmp),
        encode_image(PHOTO, "JPEG") + b"trailing bytes",
        encode_image(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(90)]),
        encode_image(PHOTO, "GIF", save_all=True, append_images=[PHOTO.rotate(90)]),
        encode_image(PHOTO.convert("P"), "PNG", transparency=3),
        encode_image(PHOTO.resize((1, 1)), "JPEG"),
        encode_image(PHOTO.resize((1, 1)), "PNG"),
    ]
    for index, (content, actual) in enumerate(zip(files, decode_files(tmp_path, files, device), strict=True)):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
        expected = np.where(np.asarray(upright)[..., 3:] == 0, 255, np.asarray(upright)[..., :3])
        assert actual.shape == expected.shape == (*EncodedImage.from_bytes(content).size, 3), index
        assert np.abs(actual.astype(int) - expected).mean() <= (1 if device == "cuda" else 0), index


def test_malformed_exif_is_ignored(tmp_path):
    (actual,) = decode_files(
        tmp_path, [encode_image(PHOTO, "JPEG", exif=b"Exif\0\0not a directory", dpi=(72, 72))], "cpu"
    )
    np.testing.assert_array_equal(actual, Image.open(io.BytesIO(encode_image(PHOTO, "JPEG"))))


def test_16_bit_and_float_gray_is_scaled_to_8_bits(tmp_path):
    gray = np.asarray(PHOTO.convert("L"))
    deep = Image.fromarray(gray.astype(np.uint16) * 257)
    files = [
        *(encode_image(deep, kind) for kind in ("PNG", "TIFF", "PPM")),
        encode_image(Image.fromarray(gray / np.float32(255)), "TIFF"),
    ]
    for actual in decode_files(tmp_path, files, "cpu"):
        np.testing.assert_array_equal(actual, np.repeat(gray[..., None], 3, axis=2))


def make_png_with_header_size(width, height):
    content = bytearray(encode_image(PHOTO, "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


SMALL_JPEG, SMALL_PNG = (encode_image(PHOTO.resize((16, 16)), kind) for kind in ("JPEG", "PNG"))
NOISY_JPEG = encode_image(Image.fromarray(generate_images(2, 16, 16)[1]), "JPEG", quality=100, subsampling=0)
BAD_FILES = {
    "empty": (b"", "it is empty"),
    "text": (b"<html>404</html>", "not an image"),
    "cut header": (SMALL_JPEG[:100], ""),
    "cut jpeg": (SMALL_JPEG[:-40], "truncated"),
    "hollow jpeg": (NOISY_JPEG[:900] + NOISY_JPEG[1200:], "damaged"),
    "cut png": (SMALL_PNG[:-200], "truncated"),
    "damaged png": (SMALL_PNG[:60] + bytes(100) + SMALL_PNG[160:], ""),
    "too large": (make_png_with_header_size(12_000, 12_000), "limit"),
    "far too large": (make_png_with_header_size(100_000, 100_000), "limit"),
}


@pytest.fixture
def paths(tmp_path):
    """Ten files whose labels are their ids."""
    return save_class_directories(tmp_path / "test", generate_images(10, 16, 16), range(10))


@pytest.mark.parametrize("cache_gb", [0, 1])
@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_file_raises_with_its_path_or_is_skipped(tmp_path, paths, kind, cache_gb, device):
    def run_epoch(**options):
        loader = Loader(
            tmp_path,
            Augment("noise"),
            4,
            split="test",
            cache_gb=cache_gb,
            mean=0.5,
            std=0.2,
            device=device,
            **options,
        )
        return loader, list(loader)

    _, all_batches = run_epoch()
    paths[3].write_bytes(BAD_FILES[kind][0])
    with pytest.raises(InputError, match=f"{paths[3]}: .*{BAD_FILES[kind][1]}"):
        run_epoch()
    loader, batches = run_epoch(on_bad="skip")
    assert list(loader.bad_files) == [str(paths[3])]
    for (x, y), (all_x, all_y) in zip(batches, all_batches, strict=True):
        assert torch.equal(y, all_y[all_y != 3]) and torch.equal(x, all_x[all_y != 3])


@pytest.mark.parametrize(
    "options", [{}, {"cache_gb": 0}, {"cache_gb": 0, "degrade_at": "native", "engine": "dali"}]
)
def test_loader_skips_batches_of_only_bad_files(tmp_path, paths, options, monkeypatch):
    monkeypatch.setattr("dalideg.loading.pipeline.STREAMED_CHUNK_SAMPLES", 2)
    for path in paths[:9]:
        path.write_bytes(b"")
    assert [
        y.tolist() for _, y in Loader(tmp_path, Augment(), 2, split="test", on_bad="skip", **options)
    ] == [[9]]
    paths[9].write_bytes(b"")
    with pytest.raises(InputError, match="every image"):
        list(Loader(tmp_path, split="test", on_bad="skip", **options))


def test_doctor_lists_every_bad_file_with_counts_and_sizes(tmp_path, paths, capsys):
    assert main(["doctor", "--data", str(tmp_path)]) == 0
    assert "10 good images and 0 bad. All are 16 x 16." in capsys.readouterr().out
    for path, (content, _) in zip(paths, BAD_FILES.values(), strict=False):
        path.write_bytes(content)
    PHOTO.save(paths[9])
    assert main(["doctor", "--data", str(tmp_path)]) == 2
    out = capsys.readouterr().out
    assert [str(path) in out for path in paths] == [True] * 9 + [False]
    assert "All are 50 x 37" in out and ["9", "1"] in [line.split() for line in out.splitlines()]


def test_transparency_is_composited_over_white(tmp_path):
    ink = Image.new("RGBA", (3, 1))
    ink.putdata([(0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)])
    files = [
        encode_image(ink, "PNG"),
        encode_image(ink.convert("LA"), "PNG"),
        encode_image(ink, "WEBP", lossless=True),
        encode_image(ink, "TIFF"),
    ]
    for actual in decode_files(tmp_path, files, "cpu"):
        assert actual[0, :, 1].tolist() == [255, 127, 0]


def test_12_bit_tiff_needs_a_declared_white_level(tmp_path):
    deep = Image.fromarray(np.array([[0, 2048, 4095]], np.uint16))
    (actual,) = decode_files(tmp_path, [encode_image(deep, "TIFF", tiffinfo={281: 4095})], "cpu")
    assert actual[0, :, 0].tolist() == [0, 128, 255]
    with pytest.raises(DecodeError, match="12 bits"):
        EncodedImage.from_bytes(encode_image(deep, "TIFF")).decode()


def test_png_exif_after_the_pixel_data_is_applied(tmp_path):
    tag, plain = b"eXIf" + make_exif(6).tobytes()[6:], encode_image(PHOTO, "PNG")
    chunk = struct.pack(">I", len(tag) - 4) + tag + struct.pack(">I", zlib.crc32(tag))
    (actual,) = decode_files(tmp_path, [plain[:-12] + chunk + plain[-12:]], "cpu")
    np.testing.assert_array_equal(actual, np.rot90(np.asarray(PHOTO), -1))


def test_format_without_a_plugin_raises_with_its_path(tmp_path, paths):
    (paths[0].parent / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(InputError, match=r"IMG_1\.HEIC"):
        list(Loader(tmp_path, split="test"))


def test_import_keeps_pillows_warning_filters():
    program = "import dalideg, warnings; dalideg.Loader; assert 'Bomb' not in str(warnings.filters)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_pipeline_failure_is_not_reported_as_a_bad_file(tmp_path, paths, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("the device was lost")

    monkeypatch.setattr("dalideg.engines.dali.runner.PipelineRunner.__call__", fail)
    with pytest.raises(RuntimeError, match="the device was lost"):
        list(Loader(tmp_path, split="test", on_bad="skip", device="cpu"))
