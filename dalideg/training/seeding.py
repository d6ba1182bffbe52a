"""Seed the global random generators for each step, so that a checkpoint needs no generator state."""

import random

import numpy as np
import torch


def seed_generators(device: torch.device, entropy: tuple[int, ...], seeds_host: bool) -> None:
    """Seed the generator of `device` from `entropy`, and with `seeds_host` also the three on the host."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    if seeds_host or device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    if seeds_host:
        random.seed(seed)
        np.random.seed(seed)
