"""Classify with a CLIP or SigLIP model, by the similarity of an image to each class's prompt."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import batched
from typing import Any

import torch
from torch import nn

from dalideg.base.errors import InputError, import_extra
from dalideg.models.metadata import get_metadata
from dalideg.models.output_kinds import OutputKind
from dalideg.models.sources.hugging_face import HubModel

_TEXT_BATCH_SIZE = 64


class ZeroShotClassifier(nn.Module):
    """Returns the `logits_per_image` of a dual encoder, for text embeddings that were computed once."""

    pretrained_cfg: dict[str, Any]
    text_embeddings: torch.Tensor

    def __init__(self, encoder: HubModel, text_embeddings: torch.Tensor) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("text_embeddings", text_embeddings, persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        model = self.encoder.model
        similarities = nn.functional.normalize(self.encoder(images).float()) @ self.text_embeddings.T
        return similarities * model.logit_scale.exp() + getattr(model, "logit_bias", 0)


@cache
def _get_imagenet_info() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo("imagenet-22k")


def format_class_name(name: str, is_detailed: bool = False) -> str:
    """Return a class name without underscores, or a synset's first lemma or, if `is_detailed`, definition."""
    if re.match(r"n\d{8}(?!\d)", name):
        with suppress(KeyError):
            description = _get_imagenet_info().label_name_to_description(name[:9], is_detailed)
            return description if is_detailed else description.partition(",")[0]
    return name.replace("_", " ")


def format_class_names(classes: Sequence[str]) -> list[str]:
    """Return each class's words. Synsets that share a lemma, as ImageNet's cranes do, get a definition."""
    counts = Counter(map(format_class_name, classes))
    return [format_class_name(name, counts[format_class_name(name)] > 1) for name in classes]


def _embed_texts(encoder: HubModel, texts: Sequence[str]) -> torch.Tensor:
    model = encoder.model
    try:
        tokenizer = import_extra("transformers", "hf").AutoTokenizer.from_pretrained(
            **encoder.pretrained_options
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise InputError(f"the model's tokenizer could not be loaded: {error!s:.400}") from error
    embeddings = []
    for batch in batched(texts, _TEXT_BATCH_SIZE):
        # SigLIP pools the last token of a text that is padded to its full length.
        tokens = tokenizer(
            list(batch),
            padding="longest" if model.config.model_type == "clip" else "max_length",
            max_length=model.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )
        outputs = model.get_text_features(**tokens.to(model.device))
        embeddings.append(outputs if isinstance(outputs, torch.Tensor) else outputs.pooler_output)
    return nn.functional.normalize(torch.cat(embeddings).float())


@torch.no_grad()
def build_zero_shot_classifier(encoder: nn.Module, classes: Sequence[str], prompt: str) -> nn.Module:
    """Return a classifier with an output for each of `classes`. Prompts that | joins are averaged."""
    if not (
        isinstance(encoder, HubModel)
        and hasattr(encoder.model, "get_text_features")
        and hasattr(encoder.model, "logit_scale")
    ):
        raise InputError("prompt needs a Hugging Face model with a text encoder, such as CLIP or SigLIP")
    templates = [template.strip() for template in prompt.split("|")]
    if not all("{}" in template for template in templates):
        raise InputError(
            f'each prompt needs {{}} for the class name, as in "a photo of a {{}}"; got {prompt!r}'
        )
    if all(name.isdecimal() for name in classes):
        raise InputError("a prompt needs class names, but the classes are numbers; name them with --classes")
    names = format_class_names(classes)
    embeddings = sum(
        _embed_texts(encoder, [template.replace("{}", name) for name in names]) for template in templates
    )
    classifier = ZeroShotClassifier(encoder, nn.functional.normalize(torch.as_tensor(embeddings)))
    kind = OutputKind.MULTI_LABEL_LOGITS if hasattr(encoder.model, "logit_bias") else OutputKind.LOGITS
    classifier.pretrained_cfg = replace(
        get_metadata(encoder), label_names=list(classes), embedding=False, output_kind=kind.value
    ).to_dict()
    return classifier.eval()
