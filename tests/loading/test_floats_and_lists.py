"""`degrade` and `Augment` on floats and on lists of mixed sizes."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import dalideg

PIXELS = torch.randint(256, (6, 3, 20, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_floats_are_degraded_as_their_nearest_8_bit_values(dtype, device):
    images = (PIXELS / 255 + 0.001).to(device, dtype)
    expected = dalideg.degrade((images.float() * 255).round().clamp(0, 255).byte(), "jpeg", 30)
    actual = dalideg.degrade(images, "jpeg", 30)
    torch.testing.assert_close(actual, (expected.double() / 255).to(dtype))


def test_float_arrays_and_torchvision_images_keep_their_type():
    array = PIXELS[0].permute(1, 2, 0).numpy()
    actual = dalideg.degrade(array / np.float32(255), "blur", 1)
    assert actual.dtype == np.float32 and np.array_equal(
        np.rint(actual * 255), dalideg.degrade(array, "blur", 1)
    )
    assert type(dalideg.Augment()(tv_tensors.Image(PIXELS[0] / 255))) is tv_tensors.Image


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (1, 8, 8), (8, 8)])
def test_degrade_passes_the_gradient_straight_through(shape, device):
    images = torch.rand(shape, device=device, requires_grad=True)
    gradient = torch.randn(shape, device=device)
    outputs = dalideg.degrade(images, "jpeg", 10)
    assert torch.equal(outputs, dalideg.degrade(images.detach(), "jpeg", 10))
    assert torch.equal(torch.autograd.grad(outputs, images, gradient)[0], gradient)


def test_downscale_spreads_the_gradient_over_the_input():
    images = torch.rand(1, 3, 8, 8, requires_grad=True)
    dalideg.degrade(images, "downscale", 2).sum().backward()
    assert (images.grad == 0.25).all()


@pytest.mark.parametrize("box", ["erase", "cutout"])
def test_augment_gradient_follows_the_flip_shift_and_erased_box(box, device):
    augment = dalideg.Augment("jpeg", share_degraded=0, clean_box=box, box_prob=0.7, cutout=6, seed=1)
    images = (PIXELS.to(device) / 255).requires_grad_()
    outputs = augment(images, ids=range(6))
    # Without degradation the augmentation is affine, so its Jacobian maps the inputs to the linear part.
    linear_part = outputs - augment(torch.zeros_like(images), ids=range(6))
    gradient = torch.randn_like(outputs)
    (input_gradient,) = torch.autograd.grad(outputs, images, gradient)
    torch.testing.assert_close(
        (input_gradient * images).sum((2, 3)), (gradient * linear_part).sum((2, 3)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("images", [PIXELS.float(), PIXELS / 127 - 1, PIXELS * torch.nan])
def test_floats_far_outside_the_unit_range_are_rejected(images):
    with pytest.raises(dalideg.InputError, match="must have values from 0 to 1"):
        dalideg.degrade(images, "jpeg", 50)


def test_list_items_equal_separate_calls_with_their_levels_and_ids():
    items = [PIXELS[0, :, :9], PIXELS[1:3] / 255, Image.fromarray(PIXELS[3, 0].numpy())]
    actual = dalideg.degrade(items, "noise", [5, 10, None, 30], seed=3)
    assert torch.equal(actual[0], dalideg.degrade(items[0], "noise", 5, seed=3, ids=[0]))
    assert torch.equal(actual[1], dalideg.degrade(items[1], "noise", [10, None], seed=3, ids=[1, 2]))
    assert actual[2] == dalideg.degrade(items[2], "noise", 30, seed=3, ids=[3])
    assert (
        isinstance(dalideg.degrade(tuple(items), "jpeg", 5), tuple) and dalideg.degrade([], "jpeg", 5) == []
    )


def test_augment_takes_a_list_of_floats_of_mixed_sizes(device):
    items = [PIXELS[0, :, :9].to(device), PIXELS[1].to(device)]
    augment = dalideg.Augment(seed=0)
    for actual, expected in zip(
        augment([item / 255 for item in items], ids=[4, 5]), augment(items, ids=[4, 5]), strict=True
    ):
        torch.testing.assert_close(actual, expected / 255)


@pytest.mark.cuda
def test_gpu_floats_do_not_synchronize_and_a_bad_range_raises_later():
    images = (PIXELS.cuda() / 255).requires_grad_()
    augment = dalideg.Augment("jpeg,blur+noise")

    def run_calls():
        augment(images).sum().backward()
        dalideg.degrade([images[0, :, :9], images[1]], "jpeg", [10, 20])

    run_calls()  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_calls()
        augment(images * 255)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    with pytest.raises(dalideg.InputError, match="an earlier batch had 0 to 255"):
        augment(images)
