"""Reference logits, computed with torchvision's preprocessing."""

import copy

import torch
from torchvision import transforms

NORMALIZATION = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}


def compute_reference_logits(model, images):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(**NORMALIZATION)])
    with torch.no_grad():
        return copy.deepcopy(model).eval()(torch.stack([transform(image.copy()) for image in images]))
