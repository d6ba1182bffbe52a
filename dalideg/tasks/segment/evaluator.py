"""Run a segmenter, and count each class's intersection and union with the target mask."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import sparse
from torch import nn
from torch.nn import functional

from dalideg.base.errors import InputError
from dalideg.base.transfer import upload
from dalideg.data.annotations.masks import get_mask_location, read_mask
from dalideg.data.dataset import MAX_CLASS_INDEX
from dalideg.data.split import Split
from dalideg.evaluation.bootstrap import average_defined
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.settings import SweepSettings
from dalideg.models.output_kinds import OutputKind, detect_output_kind
from dalideg.models.outputs import get_main_output
from dalideg.models.placement import create_dummy_input
from dalideg.models.sources.onnx_files import OnnxModel
from dalideg.tasks.label_agreement import MIN_LOCATED_IOU
from dalideg.tasks.spatial_task import FOUND_COLOR, LOST_COLOR, Comparison, Evaluator

DEFAULT_IGNORE_INDEX = 255
MIN_FOUND_IOU = 0.5
IGNORED = -1
_BINARY_LABELS = {0: 0, 255: 1}


@dataclass(frozen=True)
class MaskValues:
    """The result of reading every mask of a split."""

    split: Split
    first_samples: dict[int, int]  # the first sample that has each value
    digests: list[bytes]  # of each sample's mask


class MaskTarget(NamedTuple):
    labels: torch.Tensor  # (H, W) outputs of the model, or IGNORED
    areas: np.ndarray  # the pixel count of each label


class SegmentationEvaluator(Evaluator[torch.Tensor, MaskTarget]):
    record_dtype = np.dtype(
        [(name, np.int32) for name in ("sample", "label", "intersection", "union", "area")]
    )

    def __init__(
        self, model: nn.Module, masks: MaskValues | None, settings: SweepSettings, inference: InferenceContext
    ) -> None:
        super().__init__(model, settings, inference)
        needs_normalization = isinstance(model, OnnxModel) or type(model).__module__.startswith(
            "torchvision."
        )
        if needs_normalization and not self.metadata.mean and settings.classifier.mean is None:
            raise InputError("set both mean and std, as in training: the model does not declare them")
        self._masks = masks
        self._device = inference.device
        self._ignore_index = settings.task.ignore_index
        self._output_count = len(self.output_names or ()) or None  # or else set by the first logits
        self._foreground_threshold: float | None = None
        self._labels_by_value: dict[int, int] = {}
        if masks:
            self._labels_by_value = self._map_values(masks)
        elif self.class_map or self._ignore_index is not None:
            raise InputError("class_map and ignore_index need masks, and the data has none")

    def _map_values(self, masks: MaskValues) -> dict[int, int]:
        """Return the model's label, or IGNORED, for each mask value."""
        values = sorted(masks.first_samples)
        if self._ignore_index is None and not self.class_map and values in ([0, 255], [255]):
            return _BINARY_LABELS
        ignore_index = DEFAULT_IGNORE_INDEX if self._ignore_index is None else self._ignore_index
        class_map = {key: str(output) for key, output in (self.class_map or {}).items()}
        outputs_by_name = {name: index for index, name in enumerate(self.output_names or ())} | {
            "ignore": IGNORED
        }
        labels = {}
        for value in values:
            if value == ignore_index and str(value) not in class_map:
                labels[value] = IGNORED
            elif class_map:
                output = class_map.get(str(value), "")
                if not output.isdecimal() and output not in outputs_by_name:
                    raise InputError(
                        f"{self._locate_value(value)}, for which class_map gives no output index, "
                        "class name or `ignore`"
                    )
                labels[value] = int(output) if output.isdecimal() else outputs_by_name[output]
            elif not 0 <= value <= MAX_CLASS_INDEX:
                raise InputError(f"{self._locate_value(value)}, which is no class index; set ignore_index")
            else:
                labels[value] = value - self.metadata.reduces_labels
        return labels

    def _locate_value(self, value: int) -> str:
        assert self._masks is not None
        return (
            f"{get_mask_location(self._masks.split, self._masks.first_samples[value])} has the value {value}"
        )

    def get_sweep_metadata(self) -> dict[str, Any]:
        ignored_values = [value for value, label in self._labels_by_value.items() if label == IGNORED]
        optional_entries = {"ignored_values": ignored_values, "output_kind": self.metadata.output_kind}
        return super().get_sweep_metadata() | {key: value for key, value in optional_entries.items() if value}

    def summarize_preprocessing(self) -> str:
        changes = [
            f"{value} is {'ignored' if label == IGNORED else f'class {label}'}"
            for value, label in self._labels_by_value.items()
            if label != value
        ]
        suffix = f"; in the masks, {', '.join(changes[:3] + ['...'] * (len(changes) > 3))}" if changes else ""
        return super().summarize_preprocessing() + suffix

    def _resize_inputs(self, images: torch.Tensor) -> torch.Tensor:
        from torchvision.transforms.functional import resize

        size = self.metadata.resize_side or (self.metadata.input_size or [])[1:]
        return resize(images, size) if size else images

    def predict(self, images: torch.Tensor, size: tuple[int, ...]) -> list[torch.Tensor]:
        inputs = images if self.metadata.processor else self.normalize(self._resize_inputs(images))
        outputs = get_main_output(self.run_model(inputs, f"inputs of shape {tuple(inputs.shape)}"))
        if not isinstance(outputs, torch.Tensor) or outputs.ndim not in (3, 4) or len(outputs) != len(images):
            raise InputError(
                "a segmenter must return (N, classes, H, W) scores or (N, H, W) class indices; got "
                f"{tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__}"
            )
        outputs = (outputs[:, None] if outputs.ndim == 3 else outputs).to(images.device)
        if not outputs.is_floating_point():
            if outputs.shape[1] != 1 or outputs.min() < 0 or int(outputs.max()) > MAX_CLASS_INDEX:
                raise InputError(
                    f"a segmenter's integer outputs must be (N, H, W) indices up to {MAX_CLASS_INDEX:,}"
                )
            return list(functional.interpolate(outputs.float(), size, mode="nearest-exact")[:, 0].int())
        if not outputs.isfinite().all():
            raise InputError("the model's outputs are not finite; if it ran in 16 bits, try --precision 32")
        self._output_count = max(outputs.shape[1], 2)
        if outputs.shape[1] == 1 and self._foreground_threshold is None:
            dummy_input = create_dummy_input(tuple(inputs.shape[1:]), inputs.device)
            kind = detect_output_kind(self.model, dummy_input, self.metadata.output_kind)
            self._foreground_threshold = (
                0 if kind in (OutputKind.LOGITS, OutputKind.MULTI_LABEL_LOGITS) else 0.5
            )
        return [self._select_labels(scores, size) for scores in outputs]  # one at a time, to bound memory

    def _select_labels(self, scores: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
        if scores.shape[1:] != size:
            scores = functional.interpolate(scores[None].float(), size, mode="bilinear")[0]
        return (
            scores[0] > (self._foreground_threshold or 0) if len(scores) == 1 else scores.max(0).indices
        ).int()

    def get_target(self, sample: int, size: tuple[int, ...], clean_prediction: torch.Tensor) -> MaskTarget:
        labels = clean_prediction
        if self._masks:
            if self._labels_by_value is _BINARY_LABELS and (self._output_count or 0) > 2:
                raise InputError("the masks have only the values 0 and 255; set ignore_index or a class_map")
            for value, label in self._labels_by_value.items():
                if self._output_count and label >= self._output_count:
                    raise InputError(
                        f"{self._locate_value(value)}, but the model has {self._output_count} classes; "
                        "set ignore_index or a class_map"
                    )
            mask = read_mask(self._masks.split, sample)
            if mask.shape != size:
                raise InputError(
                    f"{get_mask_location(self._masks.split, sample)} is {mask.shape[1]} x {mask.shape[0]}, "
                    f"and its image is {size[1]} x {size[0]}"
                    + ("; their EXIF orientations may differ" if mask.shape == size[::-1] else "")
                )
            values, outputs = (
                upload(np.array(column, np.int32), self._device)
                for column in zip(*self._labels_by_value.items(), strict=True)
            )
            labels = outputs[torch.bucketize(upload(mask.astype(np.int32), self._device), values)]
            if not self.class_map and self.label_agreement.needs_sample(sample):
                self.label_agreement.add_items(sample, self._locate_classes(clean_prediction, labels))
        return MaskTarget(labels, torch.bincount(labels.ravel() + 1)[1:].cpu().numpy())

    def _locate_classes(self, prediction: torch.Tensor, labels: torch.Tensor) -> list[tuple[str, int, int]]:
        """Return `LabelAgreement`'s items, or none for a single match, which a constant prediction gives."""
        is_scored = labels != IGNORED
        expected, predicted = (values[is_scored].cpu().numpy() for values in (labels, prediction))
        if not len(expected):
            return []
        confusion = sparse.csr_array((np.ones(len(expected)), (expected, predicted))).tocoo()
        unions = confusion.sum(1)[confusion.row] + confusion.sum(0)[confusion.col] - confusion.data
        pairs = np.column_stack(confusion.coords)[confusion.data > MIN_LOCATED_IOU * unions].tolist()
        values = {label: value for value, label in self._labels_by_value.items()}
        return [(str(values[label]), label, output) for label, output in pairs] if len(pairs) > 1 else []

    def compare(self, prediction: torch.Tensor, target: MaskTarget) -> Comparison:
        # Bin 0 has the ignored pixels. Each label then has a bin for its wrong pixels and one for its right.
        bins = (2 * prediction + (prediction == target.labels) + 1) * (target.labels != IGNORED)
        counts = torch.bincount(bins.ravel())[1:].cpu().numpy()
        class_count = max(len(target.areas), -(-len(counts) // 2))
        false_positives, intersections = np.pad(counts, (0, 2 * class_count - len(counts))).reshape(-1, 2).T
        areas = np.pad(target.areas, (0, class_count - len(target.areas)))
        unions = areas + false_positives
        labels = np.flatnonzero(unions)
        records = np.zeros(len(labels), self.record_dtype)
        records["label"], records["area"] = labels, areas[labels]
        records["intersection"], records["union"] = intersections[labels], unions[labels]
        items = np.flatnonzero(areas)
        accuracy = intersections.sum() / areas.sum() if len(items) else np.nan
        return Comparison(records, accuracy, items, intersections[items] / unions[items])

    def find_lost(self, clean_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return (clean_scores >= MIN_FOUND_IOU) & (scores < clean_scores / 2)

    def compute_metrics(
        self, records: np.ndarray, target_records: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        if not len(records):
            raise InputError("every pixel of the scored masks is ignored, so mIoU is undefined")
        labels, classes = np.unique(records["label"], return_inverse=True)
        intersections, unions = (
            sparse.csr_array(
                (records[name].astype(float), (classes, records["sample"])), (len(labels), len(weights))
            )
            @ weights
            for name in ("intersection", "union")
        )
        with np.errstate(invalid="ignore"):
            miou = average_defined(intersections / unions)
        return {"miou": miou, "pixel_accuracy": records["intersection"].sum() / records["area"].sum()}

    def get_item_box(self, target: MaskTarget, item: int) -> np.ndarray:
        rows, columns = np.nonzero(target.labels.cpu().numpy() == np.flatnonzero(target.areas)[item])
        return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])

    def draw_items(
        self,
        image: Image.Image,
        prediction: torch.Tensor,
        target: MaskTarget,
        is_selected: np.ndarray,
        line_width: int,
    ) -> None:
        labels = target.labels.cpu().numpy()
        is_marked = np.isin(labels, np.flatnonzero(target.areas)[is_selected])
        is_right = prediction.cpu().numpy() == labels
        for color, pixels in ((FOUND_COLOR, is_marked & is_right), (LOST_COLOR, is_marked & ~is_right)):
            image.paste(color, mask=Image.fromarray(pixels * np.uint8(110)))
