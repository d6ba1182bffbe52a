"""The settings of `dalideg bench`."""

from dataclasses import dataclass

from dalideg.base.errors import check_integer, check_range

DEFAULT_MODEL = "small-cnn"


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Measure augmentation throughput on this machine, against other libraries.

    Attributes:
        out: Default: runs/bench, or runs/bench-2 and so on if that exists.
        data: As in train. Default: crops of a photo that comes with matplotlib.
        data_root: Where named data sets are kept.
        model: The network of the training steps and the sweeps. Default: small-cnn. On a GPU, recipe,
            file-training and full-sweep default to VGG16, two ResNets and ViT-B/16.
        device: auto, cpu, cuda or cuda:N.
        only: Some of alone, whole, interfaces, operators, camera, real-esrgan, corruptions, threads, files,
            formats, ranks, pairs, training, sweep, recipe, file-training, full-sweep and startup.
        degradation: Any, or chains of them. Default: jpeg,blur,noise,salt-pepper, which baselines support.
        sizes: The sides of the images, in pixels. Default: 32,64,224.
        batch_size: Default: 128, or on a CPU as many as have 1.6 million pixels if that is fewer.
        repeats: The minimum number of timings per median.
        timeout: Seconds after which a comparison stops, even if its ratios are not yet within 3%.
    """

    out: str | None = None
    data: str | None = None
    data_root: str | None = None
    model: str | None = None
    device: str = "auto"
    only: list[str] | None = None
    degradation: list[str] | None = None
    sizes: list[int] | None = None
    batch_size: int | None = None
    repeats: int = 5
    timeout: float = 5.0

    def __post_init__(self) -> None:
        check_integer("repeats", self.repeats)
        check_range("timeout", self.timeout, 0, 3600)
        check_integer("batch_size", 1 if self.batch_size is None else self.batch_size)
        for size in self.sizes or ():
            check_integer("each of sizes", size, 16, 8192)
