"""The calls to CUDA that record and replay a graph."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache

import torch

# The graph keeps one copy of the function's temporary memory. Eager calls need another, and a margin.
FREE_MEMORY_FACTOR = 3
MAX_QUEUED_REPLAYS = 8  # the inputs of each queued replay occupy device memory


class CaptureError(Exception):
    """A function cannot run as a graph. The message is the reason."""


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a high-priority stream, since torch may hand out a default-priority one to a loader as well."""
    return torch.cuda.Stream(device, priority=-1)


class CudaRecorder:
    """Records graphs that share one memory pool, so a replay invalidates the outputs of earlier replays."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._replay_events: deque[torch.cuda.Event] = deque()

    def record_graph(
        self, function: Callable[[], torch.Tensor], warm_up: Callable[[], object]
    ) -> Callable[[], torch.Tensor]:
        """Record `function` without running its kernels. Return a function that replays them.

        `warm_up` runs first on the same stream, so that libraries initialize outside the capture.
        """
        with torch.cuda.device(self._device), torch.cuda.stream(_get_capture_stream(self._device)):
            baseline_bytes = self._release_cached_memory()
            warm_up()
            temporary_bytes = torch.cuda.memory_reserved() - baseline_bytes
            self._release_cached_memory()
            if torch.cuda.mem_get_info()[0] < FREE_MEMORY_FACTOR * temporary_bytes:
                raise CaptureError(f"the GPU has too little free memory to reserve {temporary_bytes:,} bytes")
            try:
                graph, output = self._capture_kernels(function)
            except Exception:
                self._recover_from_failed_capture()
                raise
            torch.cuda.synchronize()

        def replay() -> torch.Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
                self._replay_events.append(torch.cuda.current_stream().record_event())
            if len(self._replay_events) > MAX_QUEUED_REPLAYS:
                self._replay_events.popleft().synchronize()
            return output

        return replay

    def _release_cached_memory(self) -> int:
        """Return the bytes that remain reserved."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def _capture_kernels(
        self, function: Callable[[], torch.Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            if gc.isenabled():  # destroying an unreachable graph would invalidate this capture
                gc.disable()
                stack.callback(gc.enable)
            # This moves the cuBLAS workspace into the pool. Otherwise the graphs of a stream share one
            # workspace, which some torch versions free when any of those graphs is destroyed.
            torch._C._cuda_clearCublasWorkspaces()
            stack.callback(torch._C._cuda_clearCublasWorkspaces)
            # In thread_local mode, the loader's threads may keep allocating and synchronizing.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            return graph, function()

    def _recover_from_failed_capture(self) -> None:
        """Take the allocator and the generator out of capture mode, which a failed `capture_end` omits."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        self._pool = torch.cuda.graph_pool_handle()
        with suppress(RuntimeError):  # the first launch may report the failed capture's error
            torch.zeros(1, device=self._device)
        self._capture_kernels(lambda: torch.zeros(1, device=self._device))
