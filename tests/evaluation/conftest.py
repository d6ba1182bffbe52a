import pytest
import torch
from reference_logits import compute_reference_logits
from references import generate_images
from torch import nn


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.AdaptiveAvgPool2d(6),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(144, 12),
    )


@pytest.fixture
def data(model):
    """Return images labeled with the model's clean predictions, so that clean accuracy is 1."""
    images = generate_images(53, 12, 12)
    return images, compute_reference_logits(model, images).argmax(1).numpy()
