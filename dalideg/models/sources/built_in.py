"""The built-in networks, by name."""

from collections.abc import Callable

from torch import nn

from dalideg.base.errors import check_name
from dalideg.models.networks.capsules import capsulenet, v_capsnet
from dalideg.models.networks.edsr import edsr, edsr_baseline, edsr_small
from dalideg.models.networks.pynet import PyNet
from dalideg.models.networks.pyramidnet import pyramidnet110_270
from dalideg.models.networks.resnet import resnet18, resnet50, resnet56
from dalideg.models.networks.small_cnn import fast_cnn, small_cnn, tiny_cnn
from dalideg.models.networks.vgg import vgg16
from dalideg.models.networks.whitened_cnn import whitened_cnn
from dalideg.models.sources.request import ModelRequest, call_factory

MODELS: dict[str, Callable[..., nn.Module]] = {
    "small-cnn": small_cnn,
    "tiny-cnn": tiny_cnn,
    "fast-cnn": fast_cnn,
    "whitened-cnn": whitened_cnn,
    "vgg16": vgg16,
    "resnet18": resnet18,
    "resnet50": resnet50,
    "resnet56": resnet56,
    "pyramidnet110-270": pyramidnet110_270,
    "capsulenet": capsulenet,
    "v-capsnet": v_capsnet,
    "edsr-small": edsr_small,
    "edsr-baseline": edsr_baseline,
    "edsr": edsr,
    "pynet": PyNet,
}


def build_model(request: ModelRequest) -> nn.Module:
    if request.name not in MODELS:
        import timm

        check_name("model", request.name, [*MODELS, *(f"timm/{model}" for model in timm.list_models())])
    return call_factory(MODELS[request.name], request)
