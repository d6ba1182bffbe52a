"""Tiny transformers models with their stock processors give the outputs of transformers' pipeline."""

import numpy as np
import pytest
import torch
import transformers
from command_line import main
from PIL import Image
from references import generate_images, save_class_directories

import dalideg
from dalideg.models.metadata import get_metadata

TOKENS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
STAGES = {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}
WINDOWS = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}
CLASSIFIERS = {
    "beit": TOKENS,
    "bit": STAGES | {"embedding_size": 8, "num_groups": 1},
    "clip": {"vision_config": TOKENS, "text_config": TOKENS | {"vocab_size": 8}},
    "convnext": STAGES,
    "convnextv2": STAGES,
    "cvt": {"embed_dim": [8, 8, 8], "num_heads": [1, 1, 1], "depth": [1, 2, 3]},
    "data2vec-vision": TOKENS,
    "deit": TOKENS,
    "dinov2": TOKENS,
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "focalnet": {"embed_dim": 8, "depths": [1, 1, 1, 1]},
    "hiera": {"embed_dim": 8, "depths": [1, 1, 1, 1]},
    "ijepa": TOKENS,
    "levit": {"hidden_sizes": [16, 16, 16], "depths": [1, 1, 1], "num_attention_heads": [1, 1, 1]},
    "mobilenet_v1": {"depth_multiplier": 0.05},
    "mobilenet_v2": {"depth_multiplier": 0.05},
    "mobilevit": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7},
    "mobilevitv2": {"width_multiplier": 0.25},
    "poolformer": STAGES,
    "pp_lcnet": {"scale": 0.25},
    "pvt": STAGES | {"num_attention_heads": [1] * 4},
    "pvt_v2": STAGES | {"num_attention_heads": [1] * 4},
    "regnet": STAGES | {"groups_width": 8},
    "resnet": STAGES | {"embedding_size": 8},
    "segformer": STAGES | {"num_attention_heads": [1] * 4},
    "siglip": {"vision_config": TOKENS, "text_config": TOKENS | {"vocab_size": 8}},
    "swiftformer": {"embed_dims": [8] * 4, "depths": [1] * 4},
    "swin": WINDOWS,
    "swinv2": WINDOWS,
    "timm_wrapper": {
        "architecture": "test_resnet",
        "pretrained_cfg": {"input_size": [3, 64, 64], "mean": [0.4] * 3, "std": [0.3] * 3, "crop_pct": 0.9},
    },
    "vit": TOKENS,
    "vit_msn": TOKENS,
}
PHOTOS = [generate_images(1, *size)[0] for size in ((331, 250), (97, 140))]
LABELS = ["first", "second"]


def save_model(directory, model_type, arguments, model_class=transformers.AutoModelForImageClassification):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **arguments)
    if model_type in ("deit", "levit"):  # these have a second class, with a teacher's head
        config.architectures = [type(config).__name__.replace("Config", "ForImageClassification")]
    model = model_class.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    model.save_pretrained(directory)
    if model_type != "timm_wrapper":
        processor_classes = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]
        next(filter(None, processor_classes.values()))().save_pretrained(directory)
    return model, transformers.AutoImageProcessor.from_pretrained(directory)


class RecordOutputs(torch.nn.Module):
    """A metric that keeps the clean outputs of a sweep."""

    batches = []  # noqa: RUF012

    def update(self, outputs, _targets):
        self.batches.append(outputs)

    def compute(self):
        return 0.0

    def reset(self):
        self.batches.clear()


@pytest.mark.parametrize("model_type", CLASSIFIERS)
def test_sweep_gives_the_pipelines_logits(tmp_path, model_type):
    save_model(
        tmp_path, model_type, CLASSIFIERS[model_type] | {"num_labels": 2, "id2label": dict(enumerate(LABELS))}
    )
    pipeline = transformers.pipeline("image-classification", str(tmp_path), device="cpu")
    # Its last step only sorts the logits, and fails for PP-LCNet and PVT.
    expected = np.array(
        [pipeline.forward(pipeline.preprocess(Image.fromarray(photo)))[0][0] for photo in PHOTOS]
    )
    model = dalideg.create_model(str(tmp_path), pretrained=True)
    data = list(zip(PHOTOS, LABELS, strict=True))
    dalideg.sweep(model, data, "jpeg", [10], metric=RecordOutputs(), device="cpu")
    np.testing.assert_allclose(RecordOutputs.batches[0], expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("model_type", "embed"),
    [
        ("ijepa", lambda model, pixels: model(pixels).last_hidden_state.mean(1)),
        ("clip", lambda model, pixels: model.visual_projection(model.vision_model(pixels).pooler_output)),
        ("vit_mae", lambda model, pixels: model(pixels).last_hidden_state[:, 0]),
    ],
)
def test_embedding_is_the_architectures_own(tmp_path, model_type, embed):
    reference, processor = save_model(
        tmp_path, model_type, CLASSIFIERS.get(model_type, TOKENS), transformers.AutoModel
    )
    reference.config.mask_ratio = 0.0
    pixels = processor(list(map(Image.fromarray, PHOTOS)), return_tensors="pt")["pixel_values"]
    model = dalideg.create_model(str(tmp_path), pretrained=True).eval()
    torch.testing.assert_close(model(pixels), embed(reference, pixels), atol=1e-4, rtol=1e-4)


def test_missing_weights_are_refused_only_where_they_are_used(tmp_path):
    config = transformers.ViTConfig(**TOKENS)
    backbone = transformers.ViTModel(config, add_pooling_layer=False).eval()
    backbone.save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    pixels = torch.randn(1, 3, 224, 224)
    model = dalideg.create_model(str(tmp_path), pretrained=True).eval()
    torch.testing.assert_close(model(pixels), backbone(pixels).last_hidden_state[:, 0])
    config.architectures = ["ViTForImageClassification"]
    config.save_pretrained(tmp_path)
    with pytest.raises(dalideg.InputError, match=r"lacks weights.*classifier"):
        dalideg.create_model(str(tmp_path), pretrained=True)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"hiden_size": 4}, "hidden_size"), ({"revision": "v2"}, "revision")]
)
def test_unusable_model_arguments_are_refused(tmp_path, arguments, message):
    save_model(tmp_path, "vit", TOKENS)
    with pytest.raises(dalideg.InputError, match=message):
        dalideg.create_model(str(tmp_path), pretrained=True, **arguments)


def test_stored_metadata_rebuilds_the_processor(tmp_path):
    _, processor = save_model(tmp_path, "mobilevit", CLASSIFIERS["mobilevit"])
    crop_config = get_metadata(dalideg.create_model(str(tmp_path), pretrained=True)).crop_config
    expected = processor(Image.fromarray(PHOTOS[0]), return_tensors="pt")["pixel_values"][0].flip(0)
    assert np.array_equal(crop_config.processor(PHOTOS[0]), (expected.permute(1, 2, 0) * 255).round())


def test_released_corruptions_are_not_cropped_again(tmp_path, monkeypatch):
    _, processor = save_model(tmp_path / "model", "convnext", STAGES | {"id2label": dict(enumerate(LABELS))})
    processor.size = {"shortest_edge": 224}  # below 384, it crops
    processor.save_pretrained(tmp_path / "model")
    images = generate_images(2, 224, 224)
    for severity in range(1, 6):
        save_class_directories(tmp_path / "data" / "fog" / str(severity), images, LABELS)
    inputs, forward = [], transformers.ConvNextForImageClassification.forward

    def record_inputs(model, pixel_values, **options):
        inputs.append(pixel_values.clone())
        return forward(model, pixel_values, **options)

    monkeypatch.setattr(transformers.ConvNextForImageClassification, "forward", record_inputs)
    assert (
        main("eval", "--model", tmp_path / "model", "--data", tmp_path / "data", "--out", tmp_path / "out")
        == 0
    )
    expected = processor(list(map(Image.fromarray, images)), do_resize=False, return_tensors="pt")[
        "pixel_values"
    ]
    torch.testing.assert_close(inputs[-1].cpu(), expected, atol=1e-5, rtol=0)
