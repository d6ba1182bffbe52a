"""Run the recipes of docs/training-loops.md."""

import re
from pathlib import Path

import numpy as np
import scenes
import torch
from PIL import Image

IMAGES, OBJECTS = scenes.generate_scenes(8)


def load_recipe(heading):
    page = (Path(__file__).parents[1] / "docs" / "training-loops.md").read_text()
    scope = {}
    torch.manual_seed(0)
    exec(re.search(f"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], scope)
    return scope


def test_lightning_recipe_trains_on_degraded_batches():
    scope = load_recipe("Lightning")
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2))
    inputs = []
    network.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    images = torch.randint(256, (8, 3, 16, 16)) / 255
    module = scope["Classifier"](network)
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = scope["lightning"].Trainer(max_epochs=1, accelerator="cpu", **options)
    trainer.fit(module, torch.utils.data.DataLoader(list(zip(images, [0, 1] * 4, strict=True)), 8))
    assert trainer.global_step == 1
    assert 0.1 < inputs[0].std() / module.normalize(images).std() < 0.95  # blur and JPEG smooth the noise


def test_set_transform_recipe_augments_images_of_mixed_sizes():
    import datasets
    import transformers

    dataset = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, IMAGES)), "label": range(8)})
    load_recipe("Hugging Face Datasets")["add_transform"](dataset, transformers.ViTImageProcessor(size=16))
    first, second = dataset[:8], dataset[:8]
    assert first["pixel_values"].shape == (8, 3, 16, 16) and first["labels"] == list(range(8))
    assert not torch.equal(first["pixel_values"], second["pixel_values"])


def test_detection_recipe_keeps_boxes_on_their_objects(tmp_path):
    images = np.zeros((8, 32, 64, 3), np.uint8)
    images[:, 4:28, 2:26] = 255
    path = scenes.save_coco(tmp_path, images, [[(0, 2, 4, 24, 24)]] * 8)
    lefts = set()
    for image, target in load_recipe("A detection dataset")["create_dataset"](tmp_path / "val2017", path):
        ((left, top, right, bottom),) = target["boxes"].int().tolist()
        assert image[:, top:bottom, left:right].mean() > 0.6
        lefts.add(left)
    assert lefts == {2, 38}
