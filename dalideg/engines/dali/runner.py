"""Run a DALI graph as a function, on batches of variable size."""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, tensors

from dalideg.base.threads import get_thread_count
from dalideg.engines.pixels import ImageBatch
from dalideg.kernels.ragged import RaggedBatch, get_byte_counts

MAX_BATCH_SIZE = 256

# A graph takes the name of its back end, "cpu" or "gpu", and reads its inputs from named sources.
Graph = Callable[[str], Any]


def create_source(name: str, backend: str = "cpu", layout: str = "") -> Any:
    # A call keeps its inputs alive until it returns, so host inputs need no copy.
    return fn.external_source(name=name, device=backend, layout=layout or None, no_copy=backend == "cpu")


def build_pipeline(graph: Graph, backend: str, device_id: int | None) -> Pipeline:
    pipeline = Pipeline(MAX_BATCH_SIZE, get_thread_count(), device_id, prefetch_queue_depth=1)
    with pipeline:
        pipeline.set_outputs(graph(backend))
    return pipeline


class PipelineRunner:
    """A lazily built DALI pipeline that is safe to call from several threads and after a fork."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph = graph
        self._device = device
        self._pipeline: Pipeline | None = None
        self._lock = threading.Lock()
        self._owner_pid = os.getpid()

    def __call__(self, **inputs: Any) -> Any:
        """Feed at most MAX_BATCH_SIZE samples to each source. Return a TensorList that stays valid."""
        if self._owner_pid != os.getpid():
            # A pipeline's threads do not survive a fork, and its destructor would wait for them.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pipeline))
            self._pipeline = None
            self._lock = threading.Lock()
            self._owner_pid = os.getpid()
        backend = "gpu" if self._device.type == "cuda" else "cpu"
        # DALI orders its copy of an input after torch's current stream, which belongs to the current GPU.
        with self._lock, torch.cuda.device(self._device) if backend == "gpu" else nullcontext():
            # After an error DALI's pipeline is invalid, so it is stored again only on success.
            pipeline = self._pipeline or build_pipeline(self._graph, backend, self._device.index)
            self._pipeline = None
            (output,) = pipeline.run(**inputs)
            self._pipeline = pipeline
        return output


def copy_to_torch(tensor: Any, device: torch.device) -> torch.Tensor:
    """Copy a DALI tensor into a new tensor on its `device`, on torch's current stream there."""
    from nvidia.dali.plugin.pytorch.torch_utils import feed_ndarray, to_torch_type

    out = torch.empty(tensor.shape(), dtype=to_torch_type[tensor.dtype], device=device)
    return feed_ndarray(tensor, out, torch.cuda.current_stream(device) if out.is_cuda else None)


def convert_to_pixels(tensor: Any) -> ImageBatch:
    """Wrap a host tensor, and copy a GPU's.

    Freeing a GPU's DLPack export synchronizes the whole device, which invalidates a CUDA graph's capture.
    """
    if isinstance(tensor, tensors.TensorGPU):
        return copy_to_torch(tensor, torch.device("cuda", tensor.device_id()))
    return torch.from_dlpack(tensor).numpy()


def convert_to_ragged(images: Any) -> RaggedBatch:
    """Convert a contiguous TensorList as one tensor."""
    sizes = np.array(images.shape(), np.int64)[:, :2]
    return RaggedBatch.from_buffer(
        convert_to_pixels(images.as_reshaped_tensor([int(get_byte_counts(sizes).sum())])), sizes
    )


def create_tensor_list(arrays: list[np.ndarray]) -> Any:
    """Wrap `arrays` without copying, which is faster than feeding DALI a list."""
    return tensors.TensorListCPU(list(map(tensors.TensorCPU, arrays)), contiguous=False)
