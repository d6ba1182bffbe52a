"""`corrupt`: the standard corruptions, with the signature of imagecorruptions."""

from typing import Any

from PIL import Image

from dalideg.base.errors import InputError, check_integer, check_name
from dalideg.degradations.corruptions import CORRUPTIONS
from dalideg.degradations.corruptions.constants import COCO_C, PROFILES
from dalideg.engines.pixels import expand_to_rgb
from dalideg.loading.augment import degrade


def corrupt(
    image: Any,
    severity: Any = 1,
    corruption_name: str | None = None,
    corruption_number: int = -1,
    *,
    seed: int | None = None,
    ids: Any = None,
    profile: str = COCO_C,
) -> Any:
    """Apply a standard corruption to uint8 images.

    Args:
        image: An image or a batch, in any layout that `degrade` accepts.
        severity: A severity from 1 to 5, or one per image.
        corruption_name: The corruption, such as "fog".
        corruption_number: The corruption's index, if `corruption_name` is None.
        seed: The random seed, as for `degrade`.
        ids: One integer per image, as for `degrade`.
        profile: The benchmark whose constants to use.

    Returns:
        The corrupted images. As in imagecorruptions, a grayscale image gets three channels.
    """
    check_name("profile", profile, PROFILES)
    if corruption_name is None:
        if corruption_number == -1:
            raise InputError("pass a corruption_name, such as fog, or a corruption_number")
        check_integer("corruption_number", corruption_number, 0, len(CORRUPTIONS) - 1)
        corruption_name = list(CORRUPTIONS)[corruption_number]
    check_name("corruption", corruption_name, CORRUPTIONS)
    rgb = image.convert("RGB") if isinstance(image, Image.Image) else expand_to_rgb(image)
    return degrade(rgb, f"{profile}/{corruption_name}", severity, seed=seed, ids=ids)
