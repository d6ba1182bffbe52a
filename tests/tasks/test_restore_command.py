"""`dalideg restore` on photos whose size or color space the network was not trained on."""

import numpy as np
import pytest
from command_line import main
from PIL import Image, ImageCms
from references import generate_images, save_class_directories

NETWORK = """
from torch import nn

class Identity(nn.Module):
    def __init__(self):
        super().__init__()
        convolution = nn.Conv2d(48, 48, 1, bias=False)
        nn.init.zeros_(convolution.weight)
        self.residual = nn.Sequential(nn.PixelUnshuffle(4), convolution, nn.PixelShuffle(4))

    def forward(self, images):
        return images + self.residual(images)

def create(channels, scale):
    return Identity()
"""
SIZES = [(33, 47), (32, 48), (18, 21)]


@pytest.fixture
def identity_run(tmp_path):
    """A run whose network returns its input, and needs sizes that are multiples of 4."""
    (tmp_path / "network.py").write_text(NETWORK)
    save_class_directories(tmp_path / "data", generate_images(12, 32, 32), ["photos"] * 12)
    flags = ["--task", "restore", "--data", tmp_path / "data", "--model", f"{tmp_path / 'network.py'}:create"]
    flags += ["--image_size", 16, "--patches", 1, "--epochs", 1, "--lr", 1e-12, "--precision", 32]
    assert main("train", *flags, "--out", tmp_path / "run") == 0
    return tmp_path / "run"


def test_restore_keeps_any_size_and_the_icc_profile(identity_run, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photos = {f"{height}x{width}.png": generate_images(1, height, width)[0] for height, width in SIZES}
    (tmp_path / "photos").mkdir()
    for name, photo in photos.items():
        Image.fromarray(photo).save(tmp_path / "photos" / name, icc_profile=profile)
    assert main("restore", identity_run, tmp_path / "photos", "--out", tmp_path / "restored") == 0
    for name, photo in photos.items():
        with Image.open(tmp_path / "restored" / name) as restored:
            np.testing.assert_array_equal(restored, photo)
            assert restored.info["icc_profile"] == profile
