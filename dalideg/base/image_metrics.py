"""Per-image PSNR, SSIM and MS-SSIM of batches with values in [0, 1].

TorchMetrics is imported lazily, because importing it takes seconds.
"""

import torch

MAX_PSNR = 100.0  # for an image with no error, so that means stay finite
# Images with a shorter side below these sizes score NaN.
SSIM_WINDOW_SIZE = 11
MS_SSIM_MIN_SIZE = 176


def rgb_to_luma(images: torch.Tensor) -> torch.Tensor:
    """Return unrounded studio-range Y of ITU-R BT.601, as MATLAB's rgb2ycbcr defines it."""
    weights = images.new_tensor([65.481, 128.553, 24.966])[:, None, None]
    return ((images * weights).sum(1, keepdim=True) + 16) / 255


def compute_psnr(images: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    """Return each image's PSNR in dB. Unlike TorchMetrics, this does not synchronize with a GPU."""
    return (-10 * (images - references).square().mean((1, 2, 3)).log10()).clamp(max=MAX_PSNR)


def compute_ssim(
    images: torch.Tensor, references: torch.Tensor, uniform_window_size: int | None = None
) -> torch.Tensor:
    """Return each image's SSIM (Wang et al., 2004) over the windows that lie fully inside it.

    The window is an 11 px Gaussian unless `uniform_window_size` is set.
    """
    from torchmetrics.functional import image as metrics

    window_size = uniform_window_size or SSIM_WINDOW_SIZE
    if min(images.shape[2:]) < window_size:
        return images.new_full((len(images),), torch.nan)
    _, ssim_map = metrics.structural_similarity_index_measure(
        images,
        references,
        not uniform_window_size,
        kernel_size=window_size,
        data_range=1.0,
        return_full_image=True,
    )
    border = window_size // 2  # TorchMetrics' mean would include the reflected padding
    return ssim_map[..., border : ssim_map.shape[2] - border, border : ssim_map.shape[3] - border].mean(
        (1, 2, 3)
    )


def compute_ms_ssim(images: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    """Return each image's multi-scale SSIM (Wang, Simoncelli and Bovik, 2003)."""
    from torchmetrics.functional import image as metrics

    if min(images.shape[2:]) < MS_SSIM_MIN_SIZE:
        return images.new_full((len(images),), torch.nan)
    return metrics.multiscale_structural_similarity_index_measure(
        images, references, reduction="none", data_range=1.0
    ).reshape(-1)
