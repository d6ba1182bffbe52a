"""The base class of loaders: epoch order, batching, sharding across ranks, prefetching and resuming."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import accumulate, pairwise, repeat, starmap
from typing import NamedTuple

import numpy as np
import torch

from dalideg.base.errors import InputError, check_integer
from dalideg.base.transfer import prefetch_to_device
from dalideg.data.buffer_sizes import CHUNK_PREFETCH_DEPTH
from dalideg.data.split import Split
from dalideg.degradations.plan import Plan
from dalideg.kernels import rng


class Batch(NamedTuple):
    images: torch.Tensor
    targets: torch.Tensor
    ids: np.ndarray
    plan: Plan  # the operations applied to each image
    clean: torch.Tensor | None = None  # on request: the same crops and flips, with no degradation or box

    def split(self, sizes: list[int]) -> Iterator["Batch"]:
        """Return consecutive views with `sizes` samples. One torch call creates all views of a tensor."""
        spans = list(starmap(slice, pairwise([0, *accumulate(sizes)])))
        clean = repeat(None) if self.clean is None else self.clean.split(sizes)
        return map(
            Batch,
            self.images.split(sizes),
            self.targets.split(sizes),
            map(self.ids.__getitem__, spans),
            map(self.plan.__getitem__, spans),
            clean,
        )


def concatenate_batches(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    images, targets, ids, plans, clean = zip(*parts, strict=True)
    plan = Plan(np.concatenate([plan.rows for plan in plans]), plans[0].table, np.concatenate(ids))
    views = None if clean[0] is None else torch.cat(clean)
    return Batch(torch.cat(images), torch.cat(targets), np.concatenate(ids), plan, views)


class BatchLoader(ABC):
    split: Split
    bad_files: dict[str, str]  # the error message of each file skipped so far, by path

    def __init__(
        self,
        count: int,
        batch_size: int,
        shuffle: bool,
        seed: int,
        device: torch.device,
        rank: int,
        world_size: int,
        allow_empty: bool,
    ) -> None:
        """Set up batching of `count` samples. With `allow_empty`, a rank's shard of a batch may be empty."""
        check_integer("world_size", world_size)
        check_integer("rank", rank, 0, world_size - 1)
        check_integer("batch_size", batch_size)
        self.count = count
        self.batch_size = int(batch_size)
        self.shuffle = shuffle
        self.device = device
        self._seed = seed
        self._rank = rank
        self._world_size = world_size
        # Batch norm cannot train on one image, and dropping it would lose a sample.
        min_batch_size = 2 if shuffle and batch_size > 1 else 1
        if not allow_empty:
            if min(count, batch_size) < world_size:
                raise InputError(
                    f"batch_size ({batch_size}) and the sample count ({count}) "
                    f"must be at least world_size ({world_size})"
                )
            min_batch_size = max(min_batch_size, world_size)
        self._bounds = _get_batch_bounds(count, self.batch_size, min_batch_size)
        self.batch_sizes: list[int] = np.diff(self._bounds).tolist()  # over all ranks
        self.seek(0, 0)

    @abstractmethod
    def _render(self, groups: list[np.ndarray], epoch: int, clean: bool) -> Generator[Batch, None, None]:
        """Yield one rendered chunk per id group. A group may span several batches."""

    def _get_batches_per_chunk(self, batch_size: int) -> int:
        return 1

    @property
    def _should_prefetch(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def set_epoch(self, epoch: int) -> None:
        """Set the next iteration's epoch. A batch offset that was loaded for this epoch is kept."""
        rng.check_seed("epoch", epoch)
        if epoch != self._next_position[0]:
            self.seek(int(epoch), 0)

    def seek(self, epoch: int, batch: int) -> None:
        """Start the next iteration at this batch of this epoch."""
        self._next_position = (epoch, batch)
        self._epoch = epoch
        self.batches_done = batch

    def state_dict(self) -> dict[str, int]:
        """Return the position after the last batch yielded, and the settings that it depends on."""
        finished, batch = divmod(self.batches_done, len(self))
        return {"epoch": self._epoch + finished, "batch": batch, **self._get_resume_settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        for name, value in self._get_resume_settings().items():
            if state[name] != value:
                raise InputError(
                    f"the state is from a loader with {name} {state[name]}, and this one has {value}"
                )
        self.seek(state["epoch"], state["batch"])

    def _get_resume_settings(self) -> dict[str, int]:
        return {
            "samples": self.count,
            "batch_size": self.batch_size,
            "seed": self._seed,
            "shuffle": int(self.shuffle),
        }

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return _iterate_pairs(self.batches())

    def batches(self, clean: bool = False) -> Generator[Batch, None, None]:
        """Iterate over the next epoch as `Batch` tuples. With `clean`, include the undegraded view."""
        epoch, first_batch = self._next_position
        self.seek(epoch, first_batch)
        self._next_position = (epoch + 1, 0)
        return self._iterate_batches(epoch, first_batch, clean)

    def _iterate_batches(self, epoch: int, first_batch: int, clean: bool) -> Generator[Batch, None, None]:
        order = (
            rng.random_permutation(self.count, self._seed, rng.SHUFFLE, epoch)
            if self.shuffle
            else np.arange(self.count)
        )
        order, bounds = self._shard_order(order)
        shard_size = -(-self.batch_size // self._world_size)
        starts = range(first_batch, len(self), self._get_batches_per_chunk(shard_size))
        spans = [bounds[start : start + starts.step + 1] for start in starts]
        rendered = self._render([order[span[0] : span[-1]] for span in spans], epoch, clean)
        if self._should_prefetch:
            rendered = prefetch_to_device(self.device, rendered, depth=CHUNK_PREFETCH_DEPTH)
        with closing(rendered):
            for start, span, chunk in zip(starts, spans, rendered, strict=True):
                sizes = np.diff(span).tolist()
                if len(chunk.ids) < sum(sizes):  # a skipped file shortens only the batch that contains it
                    sizes = [int(np.isin(order[low:high], chunk.ids).sum()) for low, high in pairwise(span)]
                for self.batches_done, batch in enumerate(chunk.split(sizes), start + 1):
                    if len(batch.ids) or self._world_size > 1:  # all ranks yield the same number of batches
                        yield batch
        self.split.check_has_valid_images(len(self.split) - len(self.bad_files))

    def _shard_order(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return this rank's sample ids, and the offset of each batch among them."""
        if self._world_size == 1:
            return order, self._bounds
        positions = np.arange(len(order)) - np.repeat(self._bounds[:-1], self.batch_sizes)
        selected = np.flatnonzero(positions % self._world_size == self._rank)
        return order[selected], np.searchsorted(selected, self._bounds)


def _iterate_pairs(batches: Generator[Batch, None, None]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    with closing(batches):
        for batch in batches:
            yield batch.images, batch.targets


def _get_batch_bounds(count: int, batch_size: int, min_batch_size: int) -> np.ndarray:
    """Return the batch offsets. A last batch below `min_batch_size` is merged into the previous one."""
    starts = np.arange(0, count, batch_size)
    if len(starts) > 1 and count - starts[-1] < min_batch_size:
        starts = starts[:-1]
    return np.append(starts, count)
