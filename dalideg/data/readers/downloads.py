"""Load public datasets by name from the data root, downloading them with torchvision if necessary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dalideg.base.errors import InputError
from dalideg.base.files import get_cache_directory
from dalideg.base.locks import hold_lock
from dalideg.data.dataset import Dataset
from dalideg.data.readers.arrays import from_arrays, read_npz
from dalideg.data.readers.directories import read_directory

_TINY_IMAGENET = "https://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"


def resolve_data_root(data_root: str | os.PathLike[str] | None) -> Path:
    """Return `data_root`, else $DALIDEG_DATA, else the cache directory.

    Datasets already in ~/.cache/dalideg stay in use when XDG_CACHE_HOME moves the cache directory.
    """
    if root := data_root or os.environ.get("DALIDEG_DATA"):
        return Path(root).expanduser()
    home_cache = Path("~/.cache/dalideg").expanduser()
    has_datasets = any(home_cache.glob("cifar*")) or any(home_cache.glob("tiny-imagenet*"))
    return home_cache if has_datasets else get_cache_directory()


@contextmanager
def _lock_download(name: str, root: Path) -> Iterator[None]:
    """Exclude the other processes and machines that share `root`, and convert a failure to InputError."""
    try:
        with hold_lock(root / f".{name}.lock"):
            yield
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {root} and could not be downloaded ({error}); put it there, or set data_root"
        ) from error


def load_cifar(name: str, root: Path) -> Dataset:
    """Load CIFAR from `NAME.npz`, class directories in `NAME`, or the official archive."""
    if (root / f"{name}.npz").is_file():
        return read_npz(root / f"{name}.npz")
    if (root / name / "train").is_dir():
        return read_directory(root / name)
    import torchvision

    # torchvision checks each file's MD5 before it unpickles it.
    reader: Any = getattr(torchvision.datasets, name.upper())

    def read_parts(download: bool) -> dict[str, Any]:
        return {split: reader(root, train=split == "train", download=download) for split in ("train", "test")}

    try:
        parts = read_parts(download=False)  # without the lock, so that `root` may be read-only
    except (OSError, RuntimeError):
        with _lock_download(name, root):
            parts = read_parts(download=True)
    return from_arrays(
        name, {split: (part.data, part.targets) for split, part in parts.items()}, parts["train"].classes
    )


def load_tiny_imagenet(name: str, root: Path) -> Dataset:
    directory = root / "tiny-imagenet-200"
    if not directory.is_dir():
        from torchvision.datasets.utils import download_and_extract_archive

        # Extract to a staging directory, so that an interrupted run leaves no partial dataset.
        staging_directory = root / ".unpacking"
        url, md5 = _TINY_IMAGENET
        with _lock_download(name, root):
            if not directory.is_dir():  # another process may have finished during the wait
                download_and_extract_archive(url, root, staging_directory, md5=md5)
                (staging_directory / directory.name).rename(directory)
    return read_directory(directory)
