"""Hugging Face detectors and segmenters, with their processors' preprocessing and postprocessing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.models.metadata import ModelMetadata
from dalideg.models.processors import ProcessorTransform

# The suffix of an architecture's name, which is also that of the AutoModel class that loads it
TASKS_BY_ARCHITECTURE = {
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "segment",
    "ForUniversalSegmentation": "segment",
}


class _ProcessedModel(nn.Module):
    """A transformers model as a function of whole uint8 (3, H, W) images."""

    pretrained_cfg: dict[str, Any]

    def __init__(self, model: Any, transform: ProcessorTransform) -> None:
        super().__init__()
        self.model = model
        self._transform = transform

    def _compute_outputs(self, images: Sequence[torch.Tensor] | torch.Tensor) -> Any:
        if images[0].dtype != torch.uint8:
            raise InputError(f"this model takes uint8 (3, H, W) images, not {images[0].dtype}")
        processor = self._transform.processor
        # A center crop would misalign the outputs with the targets.
        options = {"do_center_crop": False} if getattr(processor, "do_center_crop", False) else {}
        inputs = processor(list(images), return_tensors="pt", input_data_format="channels_first", **options)
        device = images[0].device
        return self.model(
            **{name: value.to(device) for name, value in inputs.items() if name.startswith("pixel_")}
        )


class HubDetector(_ProcessedModel):
    def forward(self, images: Sequence[torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """Return each image's boxes, scores and labels on the CPU, without a score threshold."""
        outputs = self._compute_outputs(images)
        for name in ("logits", "pred_boxes"):  # on a GPU, postprocessing would synchronize for each image
            outputs[name] = outputs[name].float().cpu()
        sizes = [tuple(image.shape[1:]) for image in images]
        return self._transform.processor.post_process_object_detection(
            outputs, threshold=0.0, target_sizes=sizes
        )


class HubSegmenter(_ProcessedModel):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return (N, H, W) class indices."""
        processor = self._transform.processor
        sizes = [tuple(images.shape[2:])] * len(images)
        return torch.stack(
            processor.post_process_semantic_segmentation(self._compute_outputs(images), target_sizes=sizes)
        )


def find_architecture_suffix(config: Any) -> str | None:
    """Return the key of TASKS_BY_ARCHITECTURE that a config's architecture ends with, if any."""
    names = config.architectures or ()
    return next((suffix for name in names for suffix in TASKS_BY_ARCHITECTURE if name.endswith(suffix)), None)


def load_spatial_model(
    transformers: Any, name: str, config: Any, processor: Any, pretrained: bool, options: Mapping[str, Any]
) -> nn.Module:
    """Build a detector or a segmenter. `options` are keyword arguments of `from_pretrained`."""
    suffix = find_architecture_suffix(config) or ""
    model_class = getattr(transformers, f"AutoModel{suffix}")
    if pretrained:
        hub_model, loading_info = model_class.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        if missing_keys := sorted(
            set(loading_info["missing_keys"]) & dict(hub_model.named_parameters()).keys()
        ):
            raise InputError(f"the checkpoint lacks weights, such as {', '.join(missing_keys[:3])}")
    else:
        hub_model = model_class.from_config(
            config, dtype=torch.float32, trust_remote_code=options["trust_remote_code"]
        )
    task = TASKS_BY_ARCHITECTURE[suffix]
    transform = ProcessorTransform.from_processor(processor)
    model = (HubDetector if task == "detect" else HubSegmenter)(hub_model, transform)
    names = [str(config.id2label.get(index, "N/A")) for index in range(max(config.id2label) + 1)]
    has_names = not all(name.startswith("LABEL_") for name in names)
    model.pretrained_cfg = ModelMetadata(
        task=task,
        input="uint8",
        processor=transform.settings_json,
        label_names=names if has_names or task == "segment" else None,
        # Older checkpoints, such as SegFormer's, have the key reduce_labels.
        reduces_labels=any(
            getattr(processor, key, None) is True for key in ("do_reduce_labels", "reduce_labels")
        ),
    ).to_dict()
    return model
