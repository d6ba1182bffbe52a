"""The built-in networks, and ShakeDrop's statistics."""

import numpy as np
import pytest
import torch
from command_line import parse_settings
from scipy import ndimage, stats

import dalideg
from dalideg.models.networks import pynet
from dalideg.models.networks.capsules import route
from dalideg.models.networks.pyramidnet import ShakeDrop

PARAMETER_COUNTS = {
    "vgg16": 14_728_266,
    "resnet50": 23_520_842,
    "resnet56": 855_770,
    "pyramidnet110-270": 28_485_493,
}


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_classifiers_have_expected_parameter_counts_and_accept_32_and_64_px(name):
    with torch.device("meta"):  # shapes only; a host synchronization would raise
        model = dalideg.create_model(name, 10)
        assert [model(torch.empty(2, 3, size, size)).shape for size in (32, 64)] == [(2, 10)] * 2
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETER_COUNTS[name]


def test_resnet50_matches_torchvision_with_3x3_stem():
    from torchvision.models import resnet50

    model, reference = dalideg.create_model("resnet50", 10).eval(), resnet50(num_classes=10).eval()
    reference.conv1, reference.maxpool = torch.nn.Conv2d(3, 64, 3, 1, 1, bias=False), torch.nn.Identity()
    reference.load_state_dict(dict(zip(reference.state_dict(), model.state_dict().values(), strict=True)))
    images = torch.randn(1, 3, 16, 16)
    with torch.no_grad():
        torch.testing.assert_close(model(images), reference(images))


@pytest.mark.parametrize(
    ("dtype", "compiled"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_shakedrop_forward_and_backward_scales_are_independent_uniforms(dtype, compiled, device):
    torch.manual_seed(0)
    layer, forward, backward = ShakeDrop(0.3), [], []
    shake = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for _ in range(400):
        ones = torch.ones(8, 2, 1, 1, dtype=dtype, device=device, requires_grad=True)
        out = shake(ones)
        out.sum().backward()
        assert out.dtype == dtype and torch.equal(out[:, 0], out[:, 1])
        forward.append(out.detach()[:, 0, 0, 0])
        backward.append(ones.grad[:, 0, 0, 0])
    alpha, beta = (torch.stack(scales).float().cpu() for scales in (forward, backward))
    is_kept = (alpha == 1).all(1)
    assert (beta[is_kept] == 1).all() and stats.binomtest(int(is_kept.sum()), 400, 0.7).pvalue > 1e-3
    alpha, beta = alpha[~is_kept], beta[~is_kept]
    assert (
        stats.kstest(alpha.ravel(), "uniform", (-1, 2)).pvalue
        > 1e-3
        < stats.kstest(beta.ravel(), "uniform").pvalue
    )
    assert abs(stats.pearsonr(alpha.ravel(), beta.ravel()).statistic) < 0.12 and alpha.std(1).min() > 0
    assert torch.equal(layer.eval()(ones), ones * 0.7)


def test_recipes_set_paper_hyperparameters():
    vgg = parse_settings("train", "--config", "cifar10-jpeg", "--config", "vgg16")
    assert (vgg.model, vgg.optimizer, vgg.milestones, vgg.warmup_epochs) == ("vgg16", "radam", [], 0)
    assert parse_settings("train", "--data", "cifar10", "--config", "pyramidnet110-270").milestones == [
        75,
        150,
    ]


@pytest.mark.parametrize(
    ("name", "options", "parameter_count"),
    [
        ("resnet18", {"num_classes": 100}, 11_220_132),
        ("capsulenet", {"num_classes": 10}, 15_857_024),
        ("capsulenet", {"num_classes": 10, "decoder": True}, 49_723_968),
        ("v-capsnet", {"num_classes": 8}, 15_730_496),
        ("edsr-baseline", {}, 1_517_571),
        ("edsr", {}, 43_089_923),
        ("edsr", {"scale": 4, "enlarged": True}, 43_193_603),
        ("pynet", {}, 47_554_738),
        (
            "timm/vgg16",
            {"num_classes": 8, "head": "roy", "image_size": 64},
            14_714_688 + 2049 * 1024 + 1025 * 1032,
        ),
    ],
)
def test_other_networks_have_expected_parameter_counts(name, options, parameter_count):
    with torch.device("meta"):
        assert (
            sum(parameter.numel() for parameter in dalideg.create_model(name, **options).parameters())
            == parameter_count
        )


def test_routing_matches_paper_algorithm():
    votes = torch.randn(1, 3, 5, 4, generator=torch.Generator().manual_seed(0))
    logits = torch.zeros(5, 3)
    for rounds in (1, 2, 3):
        sums = [sum(logits[i].softmax(0)[j] * votes[0, j, i] for i in range(5)) for j in range(3)]
        capsules = torch.stack([s * s.norm() / (1 + s.norm() ** 2) for s in sums])
        torch.testing.assert_close(route(votes, rounds)[0], capsules)
        logits += torch.einsum("jid,jd->ij", votes[0], capsules)


@pytest.mark.parametrize("gain", [0, 1, 300])
def test_margin_loss_is_finite_under_amp(gain, device):
    torch.manual_seed(0)
    model = dalideg.create_model("capsulenet", 2, image_size=41, width=0.03, decoder=True, ntt=True).to(
        device
    )
    with torch.autocast(device, torch.float16):
        logits, losses = model.training_loss(
            gain * torch.rand(2, 3, 41, 41, device=device), torch.zeros(2, dtype=int, device=device)
        )
    losses.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    target_length, other_length = logits.exp().T
    margin = (0.9 - target_length).relu() ** 2 + (other_length - 0.1).relu() ** 2 / 2
    assert ((losses > margin) & (losses < margin + 0.0005 * (gain + 1) ** 2)).all()


def test_ntt_layer_starts_as_blur_and_trains_only_second_filter():
    model, images = (
        dalideg.create_model("tiny-cnn", 2, ntt=True, ntt_size=3, ntt_depth=2),
        torch.rand(1, 3, 9, 9),
    )
    window = np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16
    expected = ndimage.correlate(ndimage.correlate(images, window, mode="nearest"), window, mode="nearest")
    np.testing.assert_allclose(model.ntt(images).detach(), expected, atol=1e-6)
    assert [parameter.requires_grad for parameter in model.ntt.parameters()] == [False, True] * 2


def test_pynet_trains_level_by_level(monkeypatch):
    monkeypatch.setattr(pynet, "_load_perceptual_extractor", lambda _: lambda images: images * 2)
    model, trained_levels = dalideg.create_model("pynet", width=2), []
    for epoch in (7, 8, 16, 33, 50, 124):
        model.set_progress(epoch / 125)
        model.zero_grad()
        outputs, losses = model.training_loss(torch.rand(1, 4, 9, 20), torch.rand(1, 3, 18, 40))
        losses.sum().backward()
        assert outputs.shape == (1, 3, 18, 40)
        trained_levels += [
            level for level, layer in enumerate(model.outputs) if layer.weight.grad is not None
        ]
    assert trained_levels == [5, 4, 3, 2, 1, 0]
    early_model = dalideg.create_model("pynet", width=2)
    early_model.set_progress(0)
    model.load_state_dict(early_model.state_dict())
    assert model.level == 5
