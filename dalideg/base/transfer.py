"""Transfer and prefetch data to a device without blocking the host."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from dalideg.base.threads import prefetch

_constants: dict[tuple[int, torch.device], tuple[np.ndarray, torch.Tensor]] = {}


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy the writable `array` to `device` asynchronously. On a CPU the result shares its memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_constant(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the copy on `device` of a table that never changes. Both live until the process exits."""
    key = id(array), device
    if key not in _constants:
        _constants[key] = array, torch.tensor(array, device=device)  # blocks, so every stream may read it
    return _constants[key][1]


def upload_indices(pixels: object, indices: np.ndarray) -> Any:
    """Return `indices` on the device of `pixels`. A NumPy index into a GPU tensor would synchronize."""
    return upload(indices.astype(np.int64), pixels.device) if isinstance(pixels, torch.Tensor) else indices


@cache
def _get_prefetch_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per device, because torch caches freed memory per stream."""
    return torch.cuda.Stream(device)


def prefetch_to_device[T: tuple[object, ...] | list[Any]](
    device: torch.device, items: Generator[T, None, None], depth: int
) -> Generator[T, None, None]:
    """Produce up to `depth` of `items` on a thread and, on a GPU, on a separate stream.

    An item is yielded once the device has finished it, while the thread launches the next.
    """
    if device.type == "cpu":
        yield from prefetch(items, depth)
        return
    stream = _get_prefetch_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))

    def iterate_with_events() -> Generator[tuple[T, torch.cuda.Event], None, None]:
        with torch.cuda.device(device), torch.cuda.stream(stream), closing(items):
            for item in items:
                yield item, stream.record_event()

    with closing(prefetch(iterate_with_events(), depth)) as prefetched:
        for item, event in prefetched:
            consumer_stream = torch.cuda.current_stream(device)
            if consumer_stream != stream:  # a later stage on the same stream is already ordered
                event.synchronize()
                _record_stream(item, consumer_stream)
            yield item


def _record_stream(item: object, stream: torch.cuda.Stream) -> None:
    """Mark every tensor nested in `item` as in use by `stream`."""
    if isinstance(item, torch.Tensor):
        item.record_stream(stream)
    elif isinstance(item, tuple | list):
        for part in item:
            _record_stream(part, stream)
    elif is_dataclass(item):
        _record_stream(list(vars(item).values()), stream)
