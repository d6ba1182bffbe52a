"""The LPIPS distance (Zhang et al. 2018), through TorchMetrics."""

from pathlib import Path

import torch

from dalideg.base.errors import InputError, check_name

NETWORKS = ("alex", "vgg", "squeeze")
MIN_SIDE = 32  # smaller images score NaN


class Lpips:
    def __init__(self, network: str | bool, device: torch.device) -> None:
        """Load `network`, which is alex for True. torchvision downloads its weights on first use."""
        from torchmetrics.functional.image import lpips

        self.network = network if isinstance(network, str) else NETWORKS[0]
        check_name("lpips network", self.network, NETWORKS)
        try:
            with torch.random.fork_rng(devices=[]):
                self._distance = lpips._NoTrainLpips(pretrained=False, net=self.network)
        except OSError as error:
            raise InputError(
                f"torchvision could not load the weights of LPIPS's {self.network} network: {error}"
            ) from error
        # TorchMetrics' own load of its linear layers fails in torch 2.16: their file is not a zip file.
        path = Path(lpips.__file__).with_name("lpips_models") / f"{self.network}.pth"
        self._distance.load_state_dict(torch.load(path, "cpu", weights_only=False), strict=False)
        self._distance.to(device)

    def __call__(self, image: torch.Tensor, target: torch.Tensor) -> float:
        """Return the distance between two (1, 3, H, W) images with values in [0, 1]."""
        return (
            self._distance(image, target, normalize=True).item()
            if min(image.shape[2:]) >= MIN_SIDE
            else torch.nan
        )
