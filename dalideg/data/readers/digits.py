"""Generated digits in varied fonts, colors, angles and backgrounds, after Roy et al. (2018)."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dalideg.base.errors import check_integer
from dalideg.base.progress import iterate_with_progress
from dalideg.data.dataset import Dataset
from dalideg.data.readers.arrays import from_arrays

MAX_SIZE = 512
COUNTS = {"train": 10_000, "test": 2_000}
_FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSansMono-Bold",
    "DejaVuSerif",
    "DejaVuSerif-BoldItalic",
    "STIXGeneral",
    "STIXGeneralBol",
    "STIXGeneralItalic",
    "cmb10",
    "cmr10",
    "cmss10",
    "cmtt10",
)


def _render_glyphs(font_name: str, side: int) -> list[Image.Image]:
    font = ImageFont.truetype(
        Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font_name}.ttf"), 52 * side / 64
    )
    glyphs = []
    for digit in "0123456789":
        left, top, right, bottom = font.getbbox(digit)
        glyph = Image.new("L", (side, side))
        ImageDraw.Draw(glyph).text(((side - left - right) / 2, (side - top - bottom) / 2), digit, 255, font)
        glyphs.append(glyph)
    return glyphs


def _draw_digit(glyph: Image.Image, random: np.random.RandomState, size: int) -> np.ndarray:
    side = glyph.width
    angle = np.radians(random.uniform(-30, 30))
    zoom = random.uniform(0.8, 1.25)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) / zoom
    offset = side / 2 - rotation @ (side / 2 + random.uniform(-7, 7, 2) * side / 64)
    matrix = np.column_stack([rotation, offset]).ravel().tolist()
    glyph_mask = glyph.transform(glyph.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)

    # The background is a coarse grid of similar colors, upsampled. The glyph is lighter or darker.
    background = random.uniform(30, 225, 3)
    cells = random.randint(2, 9)
    patches = background + random.normal(0, 12, (cells, cells, 3)) + random.normal(0, 14, (cells, cells, 1))
    image = Image.fromarray(patches.clip(0, 255).astype(np.uint8)).resize(
        (size, size), Image.Resampling.BICUBIC
    )
    contrast = random.uniform(55, 130) * (1 if background.mean() < random.uniform(100, 155) else -1)
    color = (background + contrast + random.normal(0, 35, 3)).clip(0, 255)
    image.paste(tuple(color.astype(int).tolist()), mask=glyph_mask.reduce(side // size))
    return np.asarray(image)


@lru_cache(maxsize=1)
def generate_digits(size: int = 32) -> Dataset:
    """Generate the dataset at `size` pixels. Every size has the same random layouts."""
    check_integer("the size of digits", size, 8, MAX_SIZE)
    fonts = [_render_glyphs(name, 2 * size if size <= 64 else size) for name in _FONTS]  # supersampled
    random = np.random.RandomState(0)  # NumPy keeps this generator's output fixed between releases
    splits = {}
    for split, count in COUNTS.items():
        labels = np.arange(count) % 10
        images = np.empty((count, size, size, 3), np.uint8)
        for index in iterate_with_progress(range(count), "Drawing digits"):
            images[index] = _draw_digit(fonts[random.randint(len(fonts))][labels[index]], random, size)
        splits[split] = images, labels
    return replace(from_arrays("digits", splits), mirrorable=False)
