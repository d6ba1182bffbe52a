"""DALI's decoder against Pillow, whole and by region, on each back end."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from dalideg.base.devices import resolve_device
from dalideg.engines.dali.decoding import build_decode_graph
from dalideg.engines.dali.runner import PipelineRunner, convert_to_ragged, create_tensor_list


def encode_photos():
    import matplotlib.cbook

    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    for index in range(24):
        file = io.BytesIO()
        crop = photo.crop((index, 2 * index, 300 + 7 * index, 350 + 5 * index))
        crop.convert("L" if index % 8 == 7 else "RGB").save(file, "JPEG", quality=90, subsampling=index % 3)
        yield file.getvalue()


@pytest.mark.parametrize("hardware", [False, True])
@pytest.mark.parametrize("regions", [False, True])
def test_decoder_matches_pillow(device, regions, hardware):
    files = list(encode_photos())
    random = np.random.default_rng(0)
    starts = random.integers(0, 100, (len(files), 2), np.int32)
    ends = starts + random.integers(1, 200, starts.shape, np.int32)
    runner = PipelineRunner(
        partial(build_decode_graph, regions=regions, hardware=hardware), resolve_device(device)
    )
    encoded = create_tensor_list([np.frombuffer(file, np.uint8) for file in files])
    decoded = convert_to_ragged(
        runner(encoded=encoded, **({"starts": starts, "ends": ends} if regions else {}))
    )
    for file, image, (top, left), (bottom, right) in zip(files, decoded, starts, ends, strict=True):
        expected = np.asarray(Image.open(io.BytesIO(file)).convert("RGB")).astype(int)
        expected = expected[top:bottom, left:right] if regions else expected
        error = np.abs(torch.as_tensor(image).cpu().numpy() - expected)
        assert error.mean() <= (2 if device == "cuda" else 0)
