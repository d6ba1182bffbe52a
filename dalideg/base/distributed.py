"""Communication between the ranks that torchrun starts. Without torchrun, the world size is 1."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.base.network import select_gloo_interface
from dalideg.base.threads import use_all_cores

_COLLECTIVE_TIMEOUT = timedelta(hours=12)  # one rank may index a large data set while the others wait


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and device. All ranks must call the collective methods in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    cpu_group: Any = None  # a gloo group, whose collectives do not synchronize the GPUs

    @property
    def is_main_process(self) -> bool:
        """Return whether this is rank 0, which alone logs and accesses the run directory."""
        return self.rank == 0

    def all_reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        """Return the sum of `values` over all ranks, on the CPU."""
        total = values.to("cpu", copy=True)
        if self.world_size > 1:
            dist.all_reduce(total, group=self.cpu_group)
        return total

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def all_gather_dicts(self, entries: dict[str, str]) -> dict[str, str]:
        """Return the union of every rank's `entries`."""
        return {
            key: value for rank_entries in self.all_gather(entries) for key, value in rank_entries.items()
        }

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and broadcast its result."""
        with use_all_cores():
            result: list[Any] = [function() if self.is_main_process else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result, src=0, group=self.cpu_group)
        return result[0]

    def broadcast_buffers(self, model: torch.nn.Module) -> None:
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)

    def run_main_first[T](self, function: Callable[[], T]) -> T:
        """Call `function` on local rank 0 and then on the others, so that a download happens once."""
        if self.world_size == 1:
            return function()
        if os.environ.get("LOCAL_RANK", "0") != "0":
            dist.barrier(group=self.cpu_group)
            return function()
        with use_all_cores():
            result = function()
        dist.barrier(group=self.cpu_group)
        return result

    def log(self, text: str) -> None:
        if self.is_main_process:
            print(text, flush=True)


@contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    """Initialize the process group if torchrun started this process, and yield its context."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        device = resolve_device(device_name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        yield DistributedContext(device)
        return
    if ":" in device_name:
        raise InputError(f"under torchrun LOCAL_RANK selects the GPU, so device cannot be {device_name}")
    device = resolve_device(device_name)
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    rendezvous_store, rank, count = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"dalideg/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", rendezvous_store)
    select_gloo_interface(store, rank, count)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=count
    )
    if rank:
        logging.getLogger("dalideg").setLevel(logging.ERROR)
    finished = False
    try:
        yield DistributedContext(
            device, rank, count, dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        )
    except Exception as error:
        # The other ranks only see a connection close, so the first error is published in the store.
        local_error = first_error = f"rank {rank}: {error}"
        with suppress(RuntimeError):  # the store's server has exited
            first_error = store.compare_set("failure", "", local_error).decode()
        if first_error != local_error:
            raise InputError(f"the job failed on {first_error}") from None
        raise
    else:
        finished = True
    finally:
        if finished or device.type == "cpu":  # NCCL would wait for ranks that may have exited
            dist.destroy_process_group()
