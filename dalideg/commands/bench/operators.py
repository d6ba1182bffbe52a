"""The benchmark of `dalideg.fn` against the equivalent stock DALI operators."""

from collections.abc import Callable, Iterator
from typing import Any

from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow
from dalideg.commands.bench.baselines import is_installed
from dalideg.commands.bench.timing import Workload, limit_cores
from dalideg.engines.pixels import to_device


def _build_operator_pairs() -> dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]]:
    from nvidia.dali import fn, types

    from dalideg import fn as dalideg_fn

    def sample_quality() -> Any:
        return fn.random.uniform(range=[1, 100], dtype=types.INT32)

    def sample_sigma() -> Any:
        return fn.random.uniform(range=[0.1, 5])

    def apply_stock_jpeg(images: Any) -> Any:
        return fn.jpeg_compression_distortion(images, quality=sample_quality())

    return {
        "jpeg": (lambda images: dalideg_fn.jpeg(images, sample_quality()), apply_stock_jpeg),
        "blur": (
            lambda images: dalideg_fn.blur(images, sample_sigma()),
            lambda images: fn.gaussian_blur(images, sigma=sample_sigma()),
        ),
        "augment": (dalideg_fn.augment, apply_stock_jpeg),
    }


def _build_pipeline_workload(
    operator: Callable[[Any], Any], images: Any, bench: BenchmarkContext
) -> Workload:
    from dalideg.engines.dali.runner import PipelineRunner, create_source

    runner = PipelineRunner(lambda backend: operator(create_source("images", backend, "HWC")), bench.device)
    return lambda: len(runner(images=images))


def benchmark_operators(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time `dalideg.fn` on one core. The baseline of `augment` is stock JPEG distortion alone."""
    if not is_installed("nvidia.dali"):
        return
    for size in bench.sizes:
        images = to_device(
            bench.inputs.generate_crops(min(bench.get_batch_size(size), 256), size, size), bench.device
        )
        for name, (operator, stock_operator) in _build_operator_pairs().items():
            with limit_cores(1):
                workloads = {
                    f"dalideg.fn.{name}": _build_pipeline_workload(operator, images, bench),
                    "stock DALI": _build_pipeline_workload(stock_operator, images, bench),
                }
                rows = bench.measure_rows(workloads, degradation=name, size=size, batch=len(images))
            yield rows
