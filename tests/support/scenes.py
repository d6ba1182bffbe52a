"""Images of colored rectangles, with their annotations, and models that find them by color."""

import json

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

CLASSES = ("red", "green", "blue")
CATEGORY_IDS = (3, 7, 90)


def generate_scenes(count, seed=0):
    """Return images of mixed sizes, and the (class, left, top, width, height) of each one's objects."""
    random = np.random.default_rng(seed)
    images, objects = [], []
    for index in range(count):
        image = random.integers(60, size=(32 + 8 * (index % 2), 64, 3), dtype=np.uint8)
        objects.append([])
        for column in range(4 if index != 1 else 0):  # one image has no object
            if random.random() < 0.7:
                label, top, width, height = random.integers([0, 0, 2, 2], [3, 16, 12, 14]).tolist()
                image[top : top + height, 16 * column : 16 * column + width, label] = random.integers(
                    135, 256
                )
                objects[-1].append((label, 16 * column, top, width, height))
        images.append(image)
    return images, objects


def draw_mask(image, objects):
    mask = np.zeros(image.shape[:2], np.uint8)
    for label, left, top, width, height in objects:
        mask[top : top + height, left : left + width] = label + 1
    return mask


def save_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index:03}.png")


def build_coco(images, objects):
    boxes = [(index + 1, *entry) for index, entries in enumerate(objects) for entry in entries]
    return {
        "images": [
            {"id": index + 1, "file_name": f"{index:03}.png", "height": len(image), "width": image.shape[1]}
            for index, image in enumerate(images)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": image_id,
                "category_id": CATEGORY_IDS[label],
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": 0,
            }
            for number, (image_id, label, *box) in enumerate(boxes, 1)
        ],
        "categories": [{"id": key, "name": name} for key, name in zip(CATEGORY_IDS, CLASSES, strict=True)],
    }


def save_coco(root, images, objects):
    """Write COCO's own layout, and return the path of the annotation file."""
    save_images(root / "val2017", images)
    path = root / "annotations" / "instances_val2017.json"
    path.parent.mkdir()
    path.write_text(json.dumps(build_coco(images, objects)))
    return path


def save_yolo(root, images, objects):
    save_images(root / "images" / "val", images)
    (root / "labels" / "val").mkdir(parents=True)
    for index, (image, entries) in enumerate(zip(images, objects, strict=True)):
        rows, columns = image.shape[:2]
        lines = [
            f"{label} {(left + width / 2) / columns} {(top + height / 2) / rows} {width / columns} "
            f"{height / rows}\n"
            for label, left, top, width, height in entries
        ]
        if lines:
            (root / "labels" / "val" / f"{index:03}.txt").write_text("".join(lines))
    (root / "data.yaml").write_text(f"val: images/val\nnames: {list(CLASSES)}\n")
    return root


class ColorDetector(nn.Module):
    """Detects each connected region in which a channel exceeds `threshold`."""

    def __init__(self, threshold=0.5, labels=(0, 1, 2)):
        super().__init__()
        self.threshold = threshold
        self.labels = labels

    def forward(self, images):
        return [self.detect(image.cpu().numpy()) for image in images]

    def detect(self, image):
        detections = [
            (columns.start, rows.start, columns.stop + 0.01, rows.stop, channel[rows, columns].mean(), label)
            for label, channel in zip(self.labels, image, strict=True)
            for rows, columns in ndimage.find_objects(ndimage.label(channel > self.threshold)[0])
        ]
        table = torch.tensor(detections, dtype=torch.float32).reshape(-1, 6)
        return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}


def create_detector():
    return ColorDetector(), {"task": "detect", "label_names": CLASSES}


def create_weak_detector():
    return ColorDetector(0.9), {"task": "detect", "label_names": CLASSES}


class ColorSegmenter(nn.Module):
    """Returns logits of the background, and of each channel."""

    def forward(self, images):
        return nn.functional.pad(images, (0, 0, 0, 0, 1, 0), value=0.5)


def create_segmenter():
    return ColorSegmenter(), {"task": "segment", "label_names": ["background", *CLASSES]}


class ColorTagger(nn.Module):
    """Returns a logit for the presence of each color."""

    def forward(self, images):
        return 20 * (images.amax((2, 3)) - 0.5)


def create_tagger():
    metadata = {"mean": 0, "std": 1, "input_size": (3, 32, 32), "crop_pct": 1, "crop_mode": "squash"}
    return ColorTagger(), metadata | {"label_names": CLASSES, "output_kind": "multi-label logits"}
