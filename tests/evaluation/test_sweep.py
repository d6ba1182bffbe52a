"""`sweep`, compared with independently computed metrics."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from reference_logits import NORMALIZATION, compute_reference_logits
from references import apply_pillow_jpeg, generate_images, save_class_directories
from scipy import stats
from torch import nn
from torchvision import transforms

import dalideg
from dalideg import InputError, sweep
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.models.published import mark_published
from dalideg.runs.intervals import compute_interval_means


def test_curve_matches_reference_metrics(model, data, device):
    table = sweep(model, data, "jpeg", [5, 90, 40, 90], batch_size=10, device=device, **NORMALIZATION)
    assert ",".join(table.columns) == (
        "degradation,step,level,n,top1,top3,top5,loss,top1_low,top1_high,"
        "agreement,confidence,ece,balanced_accuracy"
    )
    assert table["step"].tolist() == [0, 1, 2, 3] and table["level"].tolist()[1:] == [90, 40, 5]
    labels = torch.from_numpy(data[1])
    for row in table.itertuples():
        logits = compute_reference_logits(
            model, data[0] if row.step == 0 else [apply_pillow_jpeg(image, row.level) for image in data[0]]
        )
        hits = [(logits.topk(k).indices == labels[:, None]).sum().item() for k in (1, 3, 5)]
        assert (row.n, row.top1, row.top3, row.top5) == (53, *(count / 53 for count in hits))
        assert row.loss == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-3)
        assert (row.top1_low, row.top1_high) == pytest.approx(
            tuple(stats.binomtest(hits[0], 53).proportion_ci(method="wilson"))
        )
    assert table["top1"].iloc[0] == 1 > 0.8 > table["top1"].iloc[-1]


def test_fused_and_dali_jpeg_curves_match_on_cpu(model, data):
    fused, dali = (
        sweep(model, data, "jpeg", engine=engine, device="cpu", **NORMALIZATION)
        for engine in ("fused", "dali")
    )
    assert len(fused) == 101 and fused["top1"].tolist() == dali["top1"].tolist()
    np.testing.assert_allclose(fused["loss"], dali["loss"], rtol=1e-5)


def test_noise_is_independent_of_batching_and_other_steps(model, data, monkeypatch):
    both = sweep(model, data, "salt-pepper,noise", **NORMALIZATION)
    monkeypatch.setattr("dalideg.loading.pipeline.CHUNK_VALUES", {"cpu": 1, "cuda": 1})
    single_level_loss = sweep(model, data, "noise", [37], batch_size=7, **NORMALIZATION)["loss"].iloc[1]
    assert both.query("level == 37")["loss"].item() == pytest.approx(single_level_loss, rel=1e-4)
    logits = compute_reference_logits(model, dalideg.degrade(data[0], "noise", 37, seed=0))
    assert nn.functional.cross_entropy(logits, torch.from_numpy(data[1])).item() == pytest.approx(
        single_level_loss, rel=1e-3
    )
    assert sweep(model, data, "noise", [37], seed=1, **NORMALIZATION)["loss"].iloc[1] != pytest.approx(
        single_level_loss, rel=1e-4
    )


def test_directories_manifest_and_npz_give_equal_scores(model, data, tmp_path):
    assert data[1].max() > 9
    paths = save_class_directories(tmp_path / "directories", *data)
    (tmp_path / "m.csv").write_text(
        "path,label\n" + "".join(f"{path},{label}.0\n" for path, label in zip(paths, data[1], strict=True))
    )
    np.savez(tmp_path / "d.npz", test_x=data[0], test_y=data[1])
    expected = sweep(model, data, "jpeg", [10], **NORMALIZATION)
    for name in ("directories", "m.csv", "d.npz"):
        pd.testing.assert_frame_equal(
            sweep(
                model,
                tmp_path / name,
                "jpeg",
                [10],
                **(
                    {"split": "all", "class_order": "numeric"}
                    if name == "directories"
                    else {"split": "all" if name == "m.csv" else None}
                ),
                **NORMALIZATION,
            ),
            expected,
            rtol=1e-4,
        )


@pytest.mark.parametrize("degrade_at", ["resized", "native"])
def test_sweep_decodes_once_and_honors_degrade_at(model, tmp_path, degrade_at, monkeypatch):
    from dalideg.data.decoder import Decoder

    images = [generate_images(1, 40 + 9 * index, 90 - 5 * index, index)[0] for index in range(9)]
    save_class_directories(tmp_path, images, range(9))
    decoded, decode = [], Decoder.decode
    monkeypatch.setattr(
        Decoder, "decode", lambda self, files, parts: decoded.extend(files.ids) or decode(self, files, parts)
    )
    table = sweep(
        model,
        tmp_path,
        "jpeg",
        [5, 50],
        split="all",
        image_size=28,
        class_order="numeric",
        degrade_at=degrade_at,
        device="cpu",
        **NORMALIZATION,
    )
    assert decoded == list(range(9))

    def resize_and_crop(image):
        return np.asarray(transforms.CenterCrop(28)(transforms.Resize(32)(Image.fromarray(image))))

    expected_inputs = [
        resize_and_crop(apply_pillow_jpeg(image, 5))
        if degrade_at == "native"
        else apply_pillow_jpeg(resize_and_crop(image), 5)
        for image in images
    ]
    assert table["loss"].iloc[-1] == pytest.approx(
        nn.functional.cross_entropy(compute_reference_logits(model, expected_inputs), torch.arange(9)).item(),
        rel=1e-4,
    )


def test_classes_match_by_name(model, data, tmp_path):
    names = [f"class {letter}" for letter in "lkjihgfedcba"]
    save_class_directories(tmp_path, data[0], [names[label] for label in data[1]])
    assert sweep(model, tmp_path, "blur", [0], split="all", classes=names, **NORMALIZATION)[
        "top1"
    ].tolist() == [1, 1]
    save_class_directories(tmp_path / ".few", data[0][:2], names[:2])
    with pytest.raises(InputError, match="pass classes"):
        sweep(model, tmp_path / ".few", split="all", **NORMALIZATION)
    save_class_directories(tmp_path, data[0][:1], ["zebra"])
    with pytest.raises(InputError, match="zebra"):
        sweep(model, tmp_path, split="all", classes=names, **NORMALIZATION)


class ConstantLogits(nn.Module):
    def __init__(self, *logits):
        super().__init__()
        self.logits = logits

    def forward(self, images):
        return torch.tensor(self.logits, device=images.device).expand(len(images), -1)


def test_tied_logits_predict_first_class_and_top_k_saturates():
    table = sweep(
        ConstantLogits(0.0, 0.0), (generate_images(4, 4, 4), [0, 1, 1, 1]), "blur", [1], **NORMALIZATION
    )
    assert table[["top1", "top3", "top5"]].iloc[1].tolist() == [0.25, 1, 1]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_sweep_rejects_non_finite_outputs(value):
    with pytest.raises(InputError, match="not finite"):
        sweep(ConstantLogits(1.0, value), (generate_images(2, 4, 4), [0, 0]), "blur", [1], **NORMALIZATION)


def test_sweep_rejects_incompatible_model_labels_and_levels(model, data):
    with pytest.raises(InputError, match="labels beyond the model's 2 classes"):
        sweep(ConstantLogits(0.0, 0.0), data, **NORMALIZATION)
    with pytest.raises(InputError, match=r"logits of shape \(N, classes\)"):
        sweep(nn.Identity(), data, **NORMALIZATION)
    with pytest.raises(InputError, match="name one, as in --degradation jpeg"):
        sweep(model, data, "jpeg,noise", [10], **NORMALIZATION)
    for model_without_metadata in (model, dalideg.create_model("timm/test_resnet", 12)):
        with pytest.raises(InputError, match="mean and std"):
            sweep(model_without_metadata, data)


def test_timm_model_uses_timm_preprocessing_and_rejects_unknown_classes(tmp_path):
    import timm

    model, images = (
        timm.create_model("test_resnet").eval(),
        [generate_images(1, 90, 70 + 30 * index)[0] for index in range(3)],
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    nn.init.normal_(model.fc.weight, std=10)
    expected = nn.functional.cross_entropy(
        model(torch.stack([transform(Image.fromarray(image)) for image in images])), torch.tensor([0, 1, 7])
    )
    mark_published(model)
    save_class_directories(tmp_path / "numbered", images, [0, 1, 7])
    assert sweep(model, tmp_path / "numbered", "blur", [1], split="all", device="cpu")["loss"].iloc[
        0
    ] == pytest.approx(expected.item(), rel=1e-4)
    save_class_directories(tmp_path / "named", images, "abc")
    with pytest.raises(InputError, match="cannot be matched"):
        sweep(model, tmp_path / "named", split="all")


def test_sweep_restores_weights_and_training_flags(model, data, device):
    model[4].eval()
    before = copy.deepcopy(model.state_dict())
    sweep(model, data, "noise", [50], device=device, precision="bf16", **NORMALIZATION)
    assert [module.training for module in model] == [True] * 4 + [False, True]
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize("matmul_precision", ["highest", "medium"])
def test_sweep_disables_tf32_and_restores_flags(model, data, matmul_precision, request):
    def get_tf32_flags():
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        return (
            cudnn.conv.fp32_precision,
            cudnn.allow_tf32,
            matmul.allow_tf32,
            torch.get_float32_matmul_precision(),
        )

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(matmul_precision)
    observed_flags, before = set(), get_tf32_flags()
    model.register_forward_hook(lambda *_: observed_flags.add(get_tf32_flags()))
    sweep(model, data, "blur", [1], **NORMALIZATION)
    assert observed_flags == {("ieee", False, False, "highest")}
    assert get_tf32_flags() == before


def make_curve(name, levels, top1):
    return pd.DataFrame(
        {"degradation": name, "step": range(len(top1)), "level": [np.nan, *levels], "n": 1, "top1": top1}
    )


def test_interval_means_match_reference():
    qualities = np.arange(100, 0, -1)
    means = compute_interval_means(
        make_curve("jpeg", qualities, [0.9, *qualities / 200]), DEGRADATIONS
    ).set_index("interval")["top1"]
    expected = {
        "1-20": 0.0525,
        "21-40": 0.1525,
        "41-60": 0.2525,
        "61-80": 0.3525,
        "81-100": 0.4525,
        "clean": 0.9,
        "all": 26.15 / 101,
    }
    assert means.to_dict() == pytest.approx(expected)
    partial_means = compute_interval_means(
        make_curve("blur", [0.05, *np.arange(1, 20) / 10], [1, 0, *np.arange(1, 20) / 100]), DEGRADATIONS
    )
    assert partial_means.set_index("interval")["top1"].to_dict() == pytest.approx(
        {"0.1-1": 0.055, "clean": 1}
    )


def test_intervals_match_paper():
    assert {name: " ".join(entry.intervals) for name, entry in list(DEGRADATIONS.items())[:4]} == {
        "jpeg": "1-20 21-40 41-60 61-80 81-100",
        "blur": "0.1-1 1.1-2 2.1-3 3.1-4 4.1-5",
        "noise": "1-10 11-20 21-30 31-40 41-50",
        "salt-pepper": "0.01-0.05 0.06-0.1 0.11-0.15 0.16-0.2 0.21-0.25",
    }


def test_compiled_sweep_matches_eager_after_weights_change(monkeypatch):
    original_compile, compilations = torch.compile, []

    def backend(graph, inputs):
        compilations.append((len(inputs[-1]), torch._inductor.config.freezing))
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, **_: original_compile(model, backend=backend))
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
    data = generate_images(10, 8, 8), np.arange(10) % 3
    for _ in range(2):
        torch.nn.init.normal_(model[2].weight)
        eager, compiled = (
            sweep(model, data, "jpeg", [5], batch_size=4, compile=is_compiled, **NORMALIZATION)
            for is_compiled in (False, True)
        )
        pd.testing.assert_frame_equal(eager, compiled)
    assert [frozen for _, frozen in compilations] == [True, True]
