"""`create_model`: one factory for built-in, timm, Hugging Face, ONNX and custom models."""

from typing import Any

from torch import nn

from dalideg.base.errors import InputError, check_integer, check_name
from dalideg.models.checkpoints import load_weights
from dalideg.models.networks.routed import RoutedModel
from dalideg.models.networks.wrappers import FullSizeInputWrapper, NttWrapper, RoyHead
from dalideg.models.sources import build_model, built_in, user_file
from dalideg.models.sources.request import ModelRequest


def create_model(
    name: str,
    num_classes: int | None = None,
    *,
    pretrained: bool = False,
    image_size: Any = None,
    head: str | None = None,
    ntt: bool = False,
    ntt_size: int = 5,
    ntt_depth: int = 1,
    enlarged: bool = False,
    gated: bool = False,
    trust_code: bool = False,
    **arguments: Any,
) -> nn.Module:
    """Build a model from its name.

    Args:
        name: A built-in network, `timm/NAME`, `hf/ORG/NAME`, `torchvision/NAME`, `spandrel/FILE.pth`,
            `FILE.onnx` or `file.py:factory`.
        num_classes: A classifier's output count. None keeps a pretrained model's head.
        pretrained: Load the model's published weights.
        image_size: A side or (height, width), for fixed-size models such as vision transformers.
        head: "roy" replaces a timm model's head with the MLP of Roy et al. (2018).
        ntt: Prepend the NTT layer: a frozen low-pass filter, then a trainable filter.
        ntt_size: The NTT filters' kernel size, which must be odd.
        ntt_depth: The number of NTT filter pairs.
        enlarged: Make a restorer also accept CutBlur's full-size inputs.
        gated: Add the expert weights and router that `dalideg harden` trains.
        trust_code: Let a Hugging Face model run its custom Python files.
        **arguments: Passed to the factory, such as a restorer's `channels` and `scale`.

    Returns:
        The module.
    """
    if num_classes is not None:
        check_integer("num_classes", num_classes)
    size = (image_size, image_size) if isinstance(image_size, int) else image_size and tuple(image_size)
    channels = arguments.get("channels", 3)
    subpixel_count = arguments.get("scale", 1) ** 2 if enlarged else 1
    if enlarged:
        arguments["channels"] = channels * subpixel_count
    request = ModelRequest(name, num_classes, pretrained, size, arguments, trust_code)
    model = _build_with_head(head, request) if head else build_model(request)
    if ntt:
        model = NttWrapper(model, channels * subpixel_count, ntt_size, ntt_depth)
    if gated:
        model = RoutedModel(model)
    return FullSizeInputWrapper(model, channels, subpixel_count) if enlarged else model


def create_restorer(name: str, weights: str | None, scale: int | None) -> nn.Module:
    """Build a trained restorer. A factory receives `channels`, and `scale` if that is set."""
    arguments: dict[str, Any] = {} if scale is None else {"scale": scale}
    if name in built_in.MODELS or user_file.is_user_file(name):
        arguments["channels"] = 3
    model = create_model(name, pretrained=not weights, **arguments)
    if weights:
        load_weights(model, name, weights)
    return model


def _build_with_head(head: str, request: ModelRequest) -> nn.Module:
    if not request.name.startswith("timm/"):
        raise InputError(f"head {head} requires a timm model; got {request.name}")
    check_name("head", head, ("roy",))
    if not (request.num_classes and request.size):
        raise InputError("head roy requires num_classes and image_size")
    arguments = request.arguments | {"features_only": True, "out_indices": (-1,)}
    return RoyHead(build_model(request._replace(arguments=arguments)), request.num_classes, request.size)
