"""Select a sweep's batch size, and each classifier's precision, compilation and CUDA graphs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from dalideg.base.errors import InputError
from dalideg.evaluation import acceleration
from dalideg.evaluation.acceleration import Forward
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.plan import FGSM, SweepPlan
from dalideg.evaluation.settings import SweepSettings
from dalideg.tasks.classify.classifier import Classifier

# The scores of a model that uses batch statistics depend on the batch size, so it is the same on any device.
BATCH_STATISTICS_BATCH_SIZE = 128


class Execution(NamedTuple):
    batch_size: int
    spans_levels: bool  # whether a batch may hold images of several levels


def configure_execution(
    classifiers: Sequence[Classifier],
    image_count: int,
    plan: SweepPlan,
    settings: SweepSettings,
    inference: InferenceContext,
) -> Execution:
    """Replace the forward functions of `classifiers`, for a sweep of a split of `image_count` images."""
    device = inference.device
    needs_eager_model = bool(settings.classifier.features) or FGSM.name in plan.scales  # hooks or gradients
    if needs_eager_model and (settings.compile or settings.cuda_graph is True):
        name = "compile" if settings.compile else "cuda_graph"
        raise InputError(f"{name} cannot be combined with features or fgsm")
    is_independent = all(
        acceleration.are_samples_independent(classifier.model, classifier.dummy_input)
        for classifier in classifiers
    )
    batch_size = inference.select_batch_size(
        settings.batch_size or (None if is_independent else BATCH_STATISTICS_BATCH_SIZE),
        max((classifier.metadata.crop_config.size for classifier in classifiers), key=math.prod),
    )
    if needs_eager_model:
        return Execution(batch_size, False)
    spans_levels = is_independent and settings.metric is None
    is_mixed = settings.precision == "mixed" or (
        settings.precision == "auto" and acceleration.has_fast_fp16(device)
    )
    shard_size = min(image_count, settings.samples.limit or image_count) // (
        dist.get_world_size() if dist.is_initialized() else 1
    )

    def wrap_forward(forward: Forward, classifier: Classifier, description: str) -> Forward:
        forward = acceleration.capture_forward(
            forward, classifier.model, device, settings.cuda_graph, description
        )
        return acceleration.pad_short_batches(forward, device, batch_size) if is_independent else forward

    for classifier in classifiers:
        model = classifier.model
        if is_mixed and spans_levels and not classifier.outputs_embeddings:
            fp16_forward = acceleration.build_fp16_forward(
                model,
                classifier.dummy_input,
                inference,
                batch_size,
                settings.compile,
                shard_size * len(plan.steps),
            )
            classifier.fp16_forward = fp16_forward and wrap_forward(
                fp16_forward, classifier, "the fp16 model"
            )
        compiles = settings.compile and not classifier.fp16_forward
        forward = inference.compile_model(model, batch_size) if compiles else model
        classifier.forward = wrap_forward(forward, classifier, "the model")
    return Execution(batch_size, spans_levels)
