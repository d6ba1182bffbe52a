"""The preprocess.py that `dalideg export model` writes."""

import ast
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image

from dalideg.commands.export import preprocess
from dalideg.commands.export.model import describe_preprocessing
from dalideg.data.encoded_image import decode_content
from dalideg.loading.resize import Resizer
from dalideg.models.metadata import ModelMetadata
from dalideg.models.processors import ProcessorTransform

PROCESSOR = transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8)


@pytest.mark.parametrize(
    "fields",
    [
        {"crop": "resized", "crop_pct": 0.875},
        {"crop": "pad", "input_size": [3, 12, 20]},
        {"crop_mode": "center", "interpolation": "bicubic", "crop_pct": 0.95},
        {"crop_mode": "squash", "crop_pct": 0.9},
        {"crop_mode": "border"},
        {"processor": ProcessorTransform.from_processor(PROCESSOR).settings_json},
    ],
    ids=["resized", "pad", "center", "squash", "border", "processor"],
)
def test_standalone_preprocessing_gives_the_pixels_of_a_sweep(fields, tmp_path):
    metadata = ModelMetadata(**{"input_size": [3, 16, 16], "mean": [0.4] * 3, "crop_pct": 1.0} | fields)
    metadata = metadata.with_crop_config(metadata.crop_config)
    (tmp_path / "model.json").write_text(
        json.dumps(metadata.to_dict() | describe_preprocessing(str(tmp_path), metadata))
    )
    function = runpy.run_path(shutil.copy(preprocess.__file__, tmp_path))["preprocess"]
    random = np.random.default_rng(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for index, shape in enumerate([(37, 52, 3), (61, 23, 4), (11, 14)]):
        path = tmp_path / f"{index}.png"
        Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)).save(path, exif=exif)
        (expected,) = Resizer(metadata.crop_config, torch.device("cpu"))([decode_content(path.read_bytes())])
        np.testing.assert_array_equal(function(path), expected.transpose(2, 0, 1))


def test_standalone_preprocessing_does_not_import_dalideg():
    nodes = ast.walk(ast.parse(Path(preprocess.__file__).read_text()))
    assert not any(
        "dalideg" in ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)
    )
