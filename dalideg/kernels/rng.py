"""Counter-based random numbers (SplitMix64) that are pure functions of (seed, epoch, sample id)."""

from typing import Any

import numpy as np

from dalideg.base.errors import check_integer
from dalideg.kernels.native import inline, kernel

uint64: Any = np.uint64

# Independent streams of one seed
AUGMENT, NOISE, SHUFFLE, WINDOW, TARGET, LEVELS, TRANSFORM = range(7)

MAX_SEED = 2**63 - 1


def check_seed(name: str, value: object) -> None:
    check_integer(name, value, 0, MAX_SEED)


@inline
def random_uint64(key: int, index: int) -> int:
    """Return output number `index` of the generator with state `key`. The result is a valid key too."""
    bits = uint64(key) + (uint64(index) + uint64(1)) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


@inline
def derive_sample_key(seed: int, stream: int, epoch: int, sample: int) -> int:
    """Return the generator key of one sample in one epoch and stream."""
    return random_uint64(random_uint64(random_uint64(random_uint64(0, seed), stream), epoch), sample)


@inline
def uniform(key: int, index: int) -> float:
    """Return a uniform float in [0, 1)."""
    return (random_uint64(key, index) >> uint64(11)) * 2.0**-53


@inline
def randint(key: int, index: int, count: int) -> int:
    """Return a uniform integer in [0, count)."""
    return int(uniform(key, index) * count)


@inline
def sample_categorical(key: int, index: int, cumulative_probabilities: np.ndarray) -> int:
    """Return a random category index. `cumulative_probabilities` must end at 1."""
    value = uniform(key, index)
    choice = 0
    while cumulative_probabilities[choice] <= value:
        choice += 1
    return choice


@kernel
def sample_uniform(ids: np.ndarray, count: int, seed: int, stream: int, epoch: int) -> np.ndarray:
    """Return a (len(ids), count) array of uniform floats in [0, 1)."""
    values = np.empty((len(ids), count))
    for sample in range(len(ids)):
        key = derive_sample_key(seed, stream, epoch, ids[sample])
        for index in range(count):
            values[sample, index] = uniform(key, index)
    return values


@kernel
def fold_in(keys: np.ndarray, index: int) -> np.ndarray:
    """Derive a new key from each key. The keys for different values of `index` are independent."""
    derived_keys = np.empty(len(keys), np.uint64)
    for sample in range(len(keys)):
        derived_keys[sample] = random_uint64(random_uint64(keys[sample], -1 - index), 0)
    return derived_keys


@kernel
def sample_uniform_from_keys(keys: np.ndarray, count: int) -> np.ndarray:
    """Return a (len(keys), count) array of uniform floats in [0, 1)."""
    values = np.empty((len(keys), count))
    for sample in range(len(keys)):
        for index in range(count):
            values[sample, index] = uniform(keys[sample], index)
    return values


@kernel
def random_permutation(count: int, seed: int, stream: int, epoch: int) -> np.ndarray:
    """Return a random permutation of range(count), by the Fisher-Yates shuffle."""
    key = derive_sample_key(seed, stream, epoch, 0)
    order = np.arange(count)
    for last in range(count - 1, 0, -1):
        other = randint(key, last, last + 1)
        order[last], order[other] = order[other], order[last]
    return order
