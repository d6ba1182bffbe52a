"""Apply a user's PIL transform, which may draw from the global random generators."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.errors import InputError
from dalideg.base.transfer import upload
from dalideg.engines.pixels import ImageBatch, to_rgb_array
from dalideg.kernels import rng


def apply_user_transform(
    transform: Callable[[Any], Any], images: ImageBatch, ids: np.ndarray, seed: int, epoch: int
) -> ImageBatch:
    """Apply `transform`, seeding the global generators per sample. This is not thread-safe."""
    host = images if isinstance(images, np.ndarray) else images.cpu().numpy()
    out = np.empty_like(host)
    seeds = (rng.sample_uniform(ids, 1, seed, rng.TRANSFORM, epoch)[:, 0] * 2**32).astype(int).tolist()
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        for index, sample_seed in enumerate(seeds):
            random.seed(sample_seed)
            np.random.seed(sample_seed)
            torch.default_generator.manual_seed(sample_seed)
            result = transform(Image.fromarray(host[index]))
            pixels = to_rgb_array(np.asarray(result) if isinstance(result, Image.Image) else result)
            if pixels.shape != host.shape[1:]:
                raise InputError(
                    f"the transform must keep the shape {host.shape[1:]}, but returned {pixels.shape}"
                )
            out[index] = pixels
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
    return out if isinstance(images, np.ndarray) else upload(out, images.device)
