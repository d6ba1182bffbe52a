"""COCO's box matching and average precision (Lin et al. 2014), equal to those of pycocotools.

Matching runs per image, and keeps only a label, a score and flags for each detection. Average precision
takes a weight for each image, so that one pass scores every bootstrap resample.
"""

import numpy as np
from scipy import sparse

from dalideg.evaluation.bootstrap import average_defined
from dalideg.kernels.native import inline, kernel

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
MAX_DETECTIONS = 100  # for each image and class
IS_TRUE, IS_IGNORED = range(2)
FLAGS_SHAPE = (len(AREA_RANGES), 2, len(IOU_THRESHOLDS))

# A detection, with its flags as bits. In an object's record, only IS_IGNORED is meaningful.
RECORD = np.dtype([("sample", np.int32), ("label", np.int32), ("score", np.float32), ("flags", np.uint8, 10)])

_AREA_BOUNDS = np.array(list(AREA_RANGES.values()), float)


@inline
def _compute_iou(detection: np.ndarray, box: np.ndarray, is_crowd: bool) -> float:
    width = min(detection[0] + detection[2], box[0] + box[2]) - max(detection[0], box[0])
    height = min(detection[1] + detection[3], box[1] + box[3]) - max(detection[1], box[1])
    if width <= 0 or height <= 0:
        return 0.0
    area = detection[2] * detection[3]
    return width * height / (area if is_crowd else area + box[2] * box[3] - width * height)


@kernel
def _match_detections(
    boxes: np.ndarray, labels: np.ndarray, objects: np.ndarray, is_object_ignored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's flags, and the detection that matches each object at IoU 0.5, or -1."""
    flags = np.zeros((len(boxes), *FLAGS_SHAPE), np.bool_)
    matches = np.full((len(_AREA_BOUNDS), len(IOU_THRESHOLDS), len(objects)), -1)
    candidates = np.empty(len(objects), np.int64)
    ious = np.empty(len(objects))
    for detection in range(len(boxes)):
        candidate_count = 0
        for index in range(len(objects)):
            if objects[index]["label"] == labels[detection]:
                ious[index] = _compute_iou(
                    boxes[detection], objects[index]["box"], objects[index]["is_crowd"]
                )
                candidates[candidate_count] = index
                candidate_count += ious[index] >= IOU_THRESHOLDS[0]
        area = boxes[detection, 2] * boxes[detection, 3]
        for area_index in range(len(_AREA_BOUNDS)):
            is_outside = area < _AREA_BOUNDS[area_index, 0] or area > _AREA_BOUNDS[area_index, 1]
            for threshold in range(len(IOU_THRESHOLDS)):
                # The best free object is matched, and an ignored one only if there is no other.
                best = -1
                is_ignored = True
                for index in candidates[:candidate_count]:
                    is_free = matches[area_index, threshold, index] < 0 or objects[index]["is_crowd"]
                    if is_free and ious[index] >= IOU_THRESHOLDS[threshold]:
                        is_same_kind = is_object_ignored[index, area_index] == is_ignored
                        if best < 0 or (ious[index] >= ious[best] if is_same_kind else is_ignored):
                            best = index
                            is_ignored = is_object_ignored[index, area_index]
                if best >= 0:
                    matches[area_index, threshold, best] = detection
                flags[detection, area_index, IS_TRUE, threshold] = not is_ignored
                flags[detection, area_index, IS_IGNORED, threshold] = is_ignored if best >= 0 else is_outside
    return flags, matches[0, 0]


def _find_ignored_objects(objects: np.ndarray) -> np.ndarray:
    """Return an (objects, area ranges) mask of the crowds and of the objects outside each range."""
    areas = objects["area"][:, None]
    return objects["is_crowd"][:, None] | (areas < _AREA_BOUNDS[:, 0]) | (areas > _AREA_BOUNDS[:, 1])


def _build_records(labels: np.ndarray, scores: np.ndarray | float, flags: np.ndarray) -> np.ndarray:
    records = np.zeros(len(labels), RECORD)
    records["label"] = labels
    records["score"] = scores
    records["flags"] = np.packbits(flags).reshape(records["flags"].shape)
    return records


def _unpack_flags(records: np.ndarray) -> np.ndarray:
    return np.unpackbits(records["flags"]).view(bool).reshape(-1, *FLAGS_SHAPE)


def build_object_records(objects: np.ndarray) -> np.ndarray:
    flags = np.zeros((len(objects), *FLAGS_SHAPE), bool)
    flags[:, :, IS_IGNORED, 0] = _find_ignored_objects(objects)
    return _build_records(objects["label"], 0, flags)


def match_detections(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, objects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match one image's detections, with (left, top, width, height) `boxes`, to its `objects`.

    Returns:
        The detections' records, and the score of each object's detection at IoU 0.5, or 0 if it has none.
    """
    order = np.lexsort((-scores, labels))
    sorted_labels = labels[order]
    order = order[np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels) < MAX_DETECTIONS]
    flags, matches = _match_detections(boxes[order], labels[order], objects, _find_ignored_objects(objects))
    return _build_records(labels[order], scores[order], flags), np.append(scores[order], 0)[matches]


@kernel
def _compute_class_precisions(
    samples: np.ndarray, flags: np.ndarray, weights: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """Return one class's (IoU thresholds, resamples) average precisions, for detections in score order."""
    threshold_count = len(IOU_THRESHOLDS)
    resample_count = weights.shape[1]
    totals = np.zeros(resample_count)
    ignored_totals = np.zeros((threshold_count, resample_count))
    true_totals = np.zeros((threshold_count, resample_count))
    levels = np.zeros((threshold_count, resample_count), np.int64)  # the last recall threshold reached
    precisions = np.zeros((threshold_count, resample_count, len(RECALL_THRESHOLDS)))
    for detection, sample in enumerate(samples):
        for resample in range(resample_count):
            totals[resample] += weights[sample, resample]
        for threshold in range(threshold_count):
            if flags[detection, IS_IGNORED, threshold]:
                for resample in range(resample_count):
                    ignored_totals[threshold, resample] += weights[sample, resample]
            elif flags[detection, IS_TRUE, threshold]:
                for resample in range(resample_count):
                    if weights[sample, resample]:
                        true_totals[threshold, resample] += weights[sample, resample]
                        true_total = true_totals[threshold, resample]
                        recall = true_total / object_counts[resample]
                        level = levels[threshold, resample]
                        while level + 1 < len(RECALL_THRESHOLDS) and RECALL_THRESHOLDS[level + 1] <= recall:
                            level += 1
                        levels[threshold, resample] = level
                        precision = true_total / (totals[resample] - ignored_totals[threshold, resample])
                        precisions[threshold, resample, level] = max(
                            precisions[threshold, resample, level], precision
                        )
    averages = np.zeros((threshold_count, resample_count))
    for threshold in range(threshold_count):
        for resample in range(resample_count):
            envelope = 0.0  # the best precision at this recall or a higher one
            for level in range(levels[threshold, resample], -1, -1):
                envelope = max(envelope, precisions[threshold, resample, level])
                averages[threshold, resample] += envelope
    return averages / len(RECALL_THRESHOLDS)


def compute_mean_average_precisions(
    records: np.ndarray, object_records: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return COCO's six mAP scores, with `map` for each column of `weights` and the others for the first.

    A record's `sample` is its row in `weights`. A score is NaN if there is no object in its area range.
    """
    labels, object_classes = np.unique(object_records["label"], return_inverse=True)
    is_counted = ~_unpack_flags(object_records)[:, :, IS_IGNORED, 0]
    area_weights = [weights, *[weights[:, :1].copy()] * (len(AREA_RANGES) - 1)]
    object_counts = []  # for each area range: (classes, resamples)
    for area_index, columns in enumerate(area_weights):
        entries = is_counted[:, area_index].astype(weights.dtype), (object_classes, object_records["sample"])
        object_counts.append((sparse.csr_array(entries, (len(labels), len(weights))) @ columns).astype(float))
    precisions = [np.empty((len(labels), len(IOU_THRESHOLDS), columns.shape[1])) for columns in area_weights]
    order = np.argsort(records["label"], kind="stable")
    bounds = np.searchsorted(records["label"][order], [labels, labels + 1]).T
    for index, (start, stop) in enumerate(bounds):
        indices = order[start:stop]
        ranked = records[indices[np.argsort(-records["score"][indices], kind="stable")]]
        samples, flags = ranked["sample"].copy(), _unpack_flags(ranked)
        for area_index, columns in enumerate(area_weights):
            precisions[area_index][index] = _compute_class_precisions(
                samples, flags[:, area_index].copy(), columns, object_counts[area_index][index]
            )
    means = {
        area_name: average_defined(np.where(counts[:, None] > 0, values, np.nan))
        for area_name, counts, values in zip(AREA_RANGES, object_counts, precisions, strict=True)
    }
    overall = means.pop("all")
    return {
        "map": overall.mean(0),
        "map_50": overall[0, 0],
        "map_75": overall[5, 0],
        **{f"map_{area_name}": values.mean() for area_name, values in means.items()},
    }
