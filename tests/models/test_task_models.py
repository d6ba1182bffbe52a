"""Hugging Face, torchvision and spandrel models for tasks other than classification."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scenes
import spandrel
import torch
import torchvision
import transformers
from command_line import main, run_expecting_error
from PIL import Image
from spandrel.architectures.Compact import Compact
from torchmetrics.functional.image import learned_perceptual_image_patch_similarity

import dalideg
from dalideg.models.metadata import get_metadata, parse_factory_metadata
from dalideg.models.zero_shot import build_zero_shot_classifier, format_class_name, format_class_names

IMAGES, OBJECTS = scenes.generate_scenes(4)
ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def save_hub_model(directory, *parts):
    for part in parts:
        part.save_pretrained(directory)
    return dalideg.create_model(str(directory), pretrained=True)


def test_hub_detector_equals_its_pipeline_and_declares_its_task(tmp_path):
    torch.manual_seed(0)
    config = transformers.YolosConfig(
        **ENCODER, image_size=[32, 64], num_detection_tokens=5, id2label=dict(enumerate(scenes.CLASSES))
    )
    original = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 48, "longest_edge": 96})
    model = save_hub_model(tmp_path / "model", original, processor)
    with torch.no_grad():
        (actual,) = model([torch.from_numpy(IMAGES[1]).permute(2, 0, 1)])
        outputs = original(**processor(Image.fromarray(IMAGES[1]), return_tensors="pt"))
    torch.testing.assert_close(actual, processor.post_process_object_detection(outputs, 0, [(40, 64)])[0])
    assert dalideg.sweep(model, scenes.save_coco(tmp_path, IMAGES, OBJECTS), "jpeg", [10]).columns[4] == "map"


def test_hub_segmenter_sees_the_whole_image_and_reduces_labels(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "depths": [1],
        "hidden_sizes": [8],
        "num_attention_heads": [1],
        "sr_ratios": [1],
        "patch_sizes": [3],
        "strides": [2],
        "mlp_ratios": [1],
    }
    config = transformers.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=8, num_labels=3, **sizes)
    original = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 16, "width": 16}, do_reduce_labels=True)
    masks = []
    for image in IMAGES:
        outputs = original(**processor(Image.fromarray(image), return_tensors="pt"))
        masks.append(processor.post_process_semantic_segmentation(outputs, [image.shape[:2]])[0].numpy() + 1)
    table = dalideg.sweep(
        save_hub_model(tmp_path, original, processor), list(zip(IMAGES, masks, strict=True)), "noise", [50]
    )
    assert table["miou"].iloc[0] == 1 > table["miou"].iloc[1]
    config_file = tmp_path / "preprocessor_config.json"
    config_file.write_text(config_file.read_text().replace("do_reduce_labels", "reduce_labels"))
    assert get_metadata(dalideg.create_model(str(tmp_path), pretrained=True)).reduces_labels


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_zero_shot_logits_equal_the_dual_encoders(family, tmp_path):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dark", "red", "green"]
    tokenizer = transformers.BertTokenizer(
        vocab={word: index for index, word in enumerate(words)},
        model_input_names=["input_ids", "attention_mask"],
    )
    text_config = ENCODER | {
        "vocab_size": 9,
        "max_position_embeddings": 8,
        "eos_token_id": 3,
        "bos_token_id": 2,
    }
    config = getattr(transformers, f"{family}Config")(
        text_config=text_config, vision_config=ENCODER | {"image_size": 16, "patch_size": 8}
    )
    original = getattr(transformers, f"{family}Model")(config).eval()
    size = {"height": 16, "width": 16}
    processor = getattr(transformers, f"{family}ImageProcessor")(
        size=size, **({"crop_size": size} if family == "CLIP" else {})
    )
    encoder = save_hub_model(tmp_path, original, processor, tokenizer)
    pixels = processor(IMAGES, return_tensors="pt")["pixel_values"]
    tokens = tokenizer(["a dark red", "a green"], padding="max_length", max_length=8, return_tensors="pt")
    expected = original(pixel_values=pixels, **tokens).logits_per_image
    torch.testing.assert_close(
        build_zero_shot_classifier(encoder, ["dark_red", "green"], "a {}")(pixels), expected
    )

    data = [(image, ["dark_red", "green"][index % 2]) for index, image in enumerate(IMAGES)]
    table = dalideg.sweep(encoder, data, "jpeg", [10], prompt="a {}")
    assert table["top1"].iloc[0] == (expected.argmax(1) == torch.arange(4) % 2).float().mean()
    assert "cosine" in dalideg.sweep(encoder, data, "jpeg", [10])
    with pytest.raises(dalideg.InputError, match="list them with --classes"):
        dalideg.sweep(encoder, IMAGES, "jpeg", [10], prompt="a {}")


def test_old_format_spandrel_file_does_not_run_code(tmp_path):
    (tmp_path / "old.pth").write_bytes(b"cos\nmkdir\n(V" + bytes(tmp_path / "created") + b"\ntR.")
    with pytest.raises(dalideg.InputError, match="spandrel cannot read"):
        dalideg.create_model(f"spandrel/{tmp_path}/old.pth")
    assert not (tmp_path / "created").exists()


def test_prompts_name_synsets_by_their_first_lemma():
    assert list(map(format_class_name, ["n01443537", "n01440764_tench", "hot_dog"])) == [
        "goldfish",
        "tench",
        "hot dog",
    ]


def test_synsets_that_share_a_lemma_get_different_prompts():
    bird, machine, fish = format_class_names(["n02012849", "n03126707", "n01443537"])
    assert "bird" in bird and "lifts" in machine and fish == "goldfish"


def test_torchvision_weights_declare_the_task_classes_and_preprocessing():
    detector = parse_factory_metadata(torchvision.models.detection.SSD300_VGG16_Weights.DEFAULT)
    assert (detector.task, detector.label_names[1], detector.mean) == ("detect", "person", None)
    weights = torchvision.models.segmentation.LRASPP_MobileNet_V3_Large_Weights.DEFAULT
    with (
        mock.patch.object(type(weights), "get_state_dict"),
        mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        model = dalideg.create_model("torchvision/lraspp_mobilenet_v3_large", pretrained=True)
    assert get_metadata(model).label_names == weights.meta["categories"]
    inputs = []
    model.forward = lambda images: inputs.append(images) or {"out": images}
    dalideg.sweep(model, IMAGES[:1], "jpeg", [10], device="cpu")
    torch.testing.assert_close(
        inputs[0][0], weights.transforms()(torch.from_numpy(IMAGES[0]).permute(2, 0, 1))
    )
    del model.pretrained_cfg
    with pytest.raises(dalideg.InputError, match="set both mean and std"):
        dalideg.sweep(model, IMAGES[:1], "jpeg", [10])


@pytest.fixture
def restorer_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save({"params": Compact(num_feat=4, num_conv=1, upscale=2).state_dict()}, "2x.pth")
    scenes.save_images(tmp_path / "photos", IMAGES)
    return tmp_path / "2x.pth"


def test_restore_and_eval_with_a_spandrel_file_equal_spandrel(restorer_file, tmp_path, capsys):
    descriptor = spandrel.ModelLoader().load_from_file(restorer_file)
    assert (
        main("restore", "--model", "spandrel/2x.pth", "photos/000.png", "--out", "out", "--device", "cpu")
        == 0
    )
    expected = descriptor(torch.from_numpy(IMAGES[0]).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0) * 255
    assert np.abs(np.asarray(Image.open("out/000.png")) - expected.numpy()).max() <= 0.501
    table = dalideg.sweep(dalideg.create_model("spandrel/2x.pth", pretrained=True), "photos", "downscale")
    (tmp_path / "net.py").write_text(
        "from spandrel.architectures.Compact import Compact\ndef create(scale): return "
        "Compact(num_feat=4, num_conv=1, upscale=scale)"
    )
    flags = [
        "--task",
        "restore",
        "--scale",
        2,
        "--data",
        "photos",
        "--split",
        "all",
        "--report",
        "false",
        "--pictures",
        "false",
    ]
    assert main("eval", "--model", "net.py:create", "--weights", "2x.pth", "--out", "factory", *flags) == 0
    assert pd.read_csv("factory/curve.csv")["psnr"].item() == pytest.approx(table["psnr"].item())
    torch.save({"weight": torch.zeros(2)}, "other.pth")
    assert "does not recognize" in run_expecting_error(
        capsys, "restore", "--model", "spandrel/other.pth", "photos", "--out", "other"
    )


def test_training_starts_from_a_spandrel_file_or_weights_and_outlives_the_file(restorer_file, tmp_path):
    flags = [
        "--task",
        "restore",
        "--data",
        "photos",
        "--image_size",
        16,
        "--patches",
        1,
        "--epochs",
        1,
        "--lr",
        1e-6,
    ]
    expected = torch.load("2x.pth")["params"]["body.0.weight"]
    (tmp_path / "net.py").write_text(
        "from spandrel.architectures.Compact import Compact\ndef create(): return "
        "Compact(num_feat=4, num_conv=1, upscale=2)"
    )
    assert main("train", "--model", "spandrel/2x.pth", "--out", "published", *flags) == 0
    assert (
        main("train", "--model", "net.py:create", "--weights", "2x.pth", "--scale", 2, "--out", "own", *flags)
        == 0
    )
    restorer_file.unlink()
    for run in ("published", "own"):
        weight = next(dalideg.load_model(run).parameters())
        assert 0 < (weight - expected).abs().max() < 1e-4


@pytest.mark.filterwarnings("ignore:Environment variable")
def test_lpips_equals_torchmetrics(restorer_file, monkeypatch):
    torch.manual_seed(0)
    backbone = torchvision.models.squeezenet1_1()
    monkeypatch.setattr(torchvision.models, "squeezenet1_1", lambda weights: backbone)
    options = {"task": "restore", "lpips": "squeeze", "split": "all", "device": "cpu"}
    table = dalideg.sweep(torch.nn.Identity(), "photos", "jpeg", [10], **options)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # for the reference's bundled weights
    pairs = [
        [
            torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
            for pixels in (dalideg.degrade(image, "jpeg", 10), image)
        ]
        for image in IMAGES
    ]
    expected = np.mean(
        [learned_perceptual_image_patch_similarity(*pair, "squeeze", normalize=True).item() for pair in pairs]
    )
    np.testing.assert_allclose(table[["lpips", "input_lpips"]].T, [[0, expected]] * 2, atol=1e-6)


def test_several_restorers_get_their_own_scores_in_one_sweep(restorer_file):
    torch.save(
        Compact(num_feat=4, num_conv=2, upscale=2).state_dict(),
        "other.pth",
        _use_new_zipfile_serialization=False,
    )
    assert (
        main(
            "eval",
            "--model",
            "spandrel/2x.pth,spandrel/other.pth",
            "--data",
            "photos",
            "--out",
            "both",
            "--report",
            "false",
        )
        == 0
    )
    alone = dalideg.sweep(dalideg.create_model("spandrel/other.pth", pretrained=True), "photos", "downscale")
    first, second = (pd.read_csv(f"both/{name}.pth/curve.csv")["psnr"].item() for name in ("2x", "other"))
    assert first != second == pytest.approx(alone["psnr"].item())
