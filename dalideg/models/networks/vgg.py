"""VGG-16 (Simonyan and Zisserman 2015) as Endo (2024) uses it: with batch norm and one linear layer."""

from typing import Any

from torch import nn

from dalideg.base.errors import InputError
from dalideg.models.networks.layers import make_classifier_head, make_conv_norm


def vgg16(num_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    in_channels = 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers += [*make_conv_norm(in_channels, width, bias=True), nn.ReLU(inplace=True)]
            in_channels = width
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, *make_classifier_head(in_channels, num_classes))


def load_pretrained_vgg19() -> Any:
    """Load timm's ImageNet VGG-19, to initialize a backbone or to compute a perceptual loss."""
    import timm

    try:
        return timm.create_model("vgg19.tv_in1k", pretrained=True)
    except OSError as error:
        raise InputError(f"the weights of timm/vgg19.tv_in1k could not be loaded: {error}") from error
