"""The registry of degradations: their level ranges, and the encoding of levels as kernel parameters."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np

from dalideg.base.errors import InputError, check_name, import_extra
from dalideg.degradations import camera, video
from dalideg.degradations.corruptions import CORRUPTIONS, apply_corruption
from dalideg.degradations.corruptions.constants import PROFILES
from dalideg.degradations.corruptions.weather import find_frost_directory
from dalideg.degradations.level_range import LevelRange, make_grid
from dalideg.degradations.real_esrgan import DEFAULT_CONSTANTS, apply_real_esrgan, merge_constants
from dalideg.degradations.syntax import LEVEL_SYNTAX_HINT, StepSpec
from dalideg.degradations.unfused import ImageFunction, UnfusedDegradation, build_unfused_rows
from dalideg.degradations.user_code import digest_of_function
from dalideg.kernels import layout
from dalideg.kernels.families.filter.tables import build_filter_rows
from dalideg.kernels.families.jpeg.tables import build_jpeg_rows
from dalideg.kernels.families.noise.tables import build_gaussian_rows, build_impulse_rows
from dalideg.kernels.native import kernel
from dalideg.kernels.stages import constants

MAX_TAPS = 255
MAX_KERNEL_SIZE = 101  # of a filter that is not separable
MAX_GAIN = 64  # maximum of sum(abs(weights)), after normalizing the weights to sum to 1
MAX_LEVELS = 10_000
DOWNSCALE = "downscale"
REAL_ESRGAN = "real-esrgan"
LevelEncoder = Callable[[np.ndarray], np.ndarray]  # maps levels to the rows of a level table


@dataclass(frozen=True, eq=False)
class Degradation(LevelRange):
    """A level range, with the function that encodes its levels for the kernels."""

    encode: LevelEncoder = field(kw_only=True)
    unfused: UnfusedDegradation | None = field(default=None, kw_only=True)
    limits: str = field(default="", kw_only=True)  # the text after "=" in a degradation string

    @property
    def spec_text(self) -> str:
        return str(StepSpec(self.name, self.limits or None))

    @cached_property
    def is_fixed(self) -> bool:
        """Whether the degradation string sets a single level, as in `blur=1.5`."""
        return StepSpec(self.name, self.limits or None).is_fixed


def define_unfused(level_range: LevelRange, **options: Any) -> Degradation:
    """Return a degradation that runs outside the fused kernels. `options` are `UnfusedDegradation` fields."""
    return Degradation(
        **level_range.to_config(),
        encode=partial(build_unfused_rows, level_range.name),
        unfused=UnfusedDegradation(level_range.name, **options),
    )


def _define_downscaling(name: str, grid: tuple[int, ...] = (4,), **options: Any) -> Degradation:
    """Return an unfused degradation whose level is an integer downscale factor."""
    return define_unfused(
        LevelRange(name, "scale", (1, 16), grid, 1),
        changes_size=True,
        downscales=True,
        needs_uniform_level=True,
        **options,
    )


def configure_real_esrgan(constants: Mapping[str, Any]) -> Degradation:
    """Return the real-esrgan degradation, with `constants` overriding the published values."""
    merged = merge_constants(constants)
    digest = hashlib.sha256(json.dumps(merged).encode()).hexdigest()[:16]
    return replace(
        _define_downscaling(REAL_ESRGAN, batch_function=partial(apply_real_esrgan, merged)), digest=digest
    )


@kernel
def _build_blur_rows(sigmas: np.ndarray) -> np.ndarray:
    """Return the level table rows of Gaussian blurs, truncated at 3 sigma."""
    weights = np.zeros((len(sigmas), int(3 * sigmas.max() + 0.5) + 1))
    for level, sigma in enumerate(sigmas):
        weights[level, 0] = 1
        for offset in range(1, int(3 * sigma + 0.5) + 1):
            weights[level, offset] = math.exp(-0.5 * (offset / sigma) ** 2)
    return build_filter_rows(weights, weights, False)


def _extract_half_kernel(taps: Any) -> np.ndarray:
    """Validate symmetric 1-D `taps`, and return the half that starts at the center."""
    taps = np.array(taps, np.float64)
    if taps.ndim != 1 or len(taps) % 2 == 0 or len(taps) > MAX_TAPS:
        raise InputError(f"a filter needs an odd number of taps, up to {MAX_TAPS}, not shape {taps.shape}")
    if not (taps.min() >= 0 and 0 < taps.sum() < np.inf and np.allclose(taps, taps[::-1])):
        raise InputError("a filter's taps must be symmetric, finite, not negative, and not all zero")
    return taps[None, len(taps) // 2 :]


def _make_filter_encoder(taps: Callable[[float], Any], border: str) -> LevelEncoder:
    """Return the level encoder of the separable filter whose weights are `taps(level)`."""

    @lru_cache(maxsize=1024)
    def build_row(level: float) -> np.ndarray:
        result = taps(level)
        vertical, horizontal = result if isinstance(result, tuple) and len(result) == 2 else (result, result)
        return build_filter_rows(
            _extract_half_kernel(vertical), _extract_half_kernel(horizontal), border == "zero"
        )

    return lambda levels: layout.concatenate_tables([build_row(level) for level in levels.tolist()])


def _make_motion_taps(length: float) -> Any:
    return [1], np.ones(int(length))


def _make_window_taps(size: float) -> Any:
    sigma = 0.3 * ((size - 1) / 2 - 1) + 0.8
    return np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)


_NOISE = Degradation("noise", "sigma", (0, 255), make_grid(50), encode=build_gaussian_rows)
_SALT_PEPPER = Degradation("salt-pepper", "density", (0, 1), make_grid(25, 100), encode=build_impulse_rows)
DEGRADATIONS = {
    entry.name: entry
    for entry in (
        Degradation("jpeg", "quality", (1, 100), make_grid(100)[::-1], 1, encode=build_jpeg_rows),
        Degradation("blur", "sigma", (0, 20), make_grid(50, 10), encode=_build_blur_rows),
        _NOISE,
        _SALT_PEPPER,
        replace(_NOISE, name="mono-noise", encode=partial(build_gaussian_rows, mono=True)),
        replace(_SALT_PEPPER, name="mono-salt-pepper", encode=partial(build_impulse_rows, mono=True)),
        Degradation(
            "motion-blur",
            "length",
            (1, 101),
            make_grid(31)[2::2],
            2,
            encode=_make_filter_encoder(_make_motion_taps, "zero"),
        ),
        Degradation(
            "window-blur",
            "size",
            (1, 101),
            make_grid(51)[2::2],
            2,
            encode=_make_filter_encoder(_make_window_taps, "zero"),
        ),
        define_unfused(
            LevelRange("resize", "factor", (0.01, 1), make_grid(19, 20)[:0:-1]),
            batch_function=camera.apply_resize_round_trip,
            radius=16,
        ),
        define_unfused(
            LevelRange("webp", "quality", (0, 100), make_grid(100)[::-1], 1), image_function=camera.apply_webp
        ),
        define_unfused(
            LevelRange("defocus", "radius", (0, 50), make_grid(10)),
            batch_function=camera.apply_defocus,
            radius=10,
        ),
        define_unfused(
            LevelRange("low-light", "stops", (0, 9), make_grid(12, 2)), batch_function=camera.apply_low_light
        ),
        *(
            define_unfused(
                LevelRange(name, "CRF", (0, 51), make_grid(51)[17:], 1),
                image_function=partial(video.apply_video_codec, name),
            )
            for name in video.CODECS
        ),
        define_unfused(
            LevelRange("max-side", "pixels", (1, 65536), (1024, 768, 512, 384, 256, 192, 128, 96, 64, 32), 1),
            batch_function=camera.apply_max_side,
            changes_size=True,
            needs_uniform_level=True,
        ),
        _define_downscaling(DOWNSCALE, (2, 3, 4, 6, 8), batch_function=camera.apply_downscale, radius=2),
        _define_downscaling(REAL_ESRGAN, batch_function=partial(apply_real_esrgan, DEFAULT_CONSTANTS)),
        *(
            define_unfused(
                LevelRange(f"{profile}/{name}", "severity", (1, 5), make_grid(5), 1),
                batch_function=partial(apply_corruption, profile, name),
                needs_uniform_level=True,
            )
            for profile in PROFILES
            for name in CORRUPTIONS
        ),
    )
}
_RESERVED_NAMES = frozenset((*DEGRADATIONS, *PROFILES, "auto", "clean", "fgsm", "none", "profile"))


def find_degradation(name: str) -> Degradation:
    """Return the registered degradation `name`, or the corruption `PROFILE/NAME`."""
    profile, slash, corruption = name.partition("/")
    if slash:
        check_name("profile", profile, PROFILES)
        check_name("corruption", corruption.replace("-", "_"), CORRUPTIONS)
        name = f"{profile}/{corruption.replace('-', '_')}"
        if corruption == "frost":
            find_frost_directory()
    elif name in video.CODECS:
        import_extra("av", "video")
    elif name not in DEGRADATIONS:
        if name == "profile":
            raise InputError(
                "profile needs a directory that dalideg profile wrote, as in profile:runs/profile"
            )
        if re.search(r"[\d.]$", name) and re.split(r"[^a-z-]", name)[0].strip("-") in DEGRADATIONS:
            raise InputError(f"unknown degradation {name!r}; {LEVEL_SYNTAX_HINT}")
        check_name("degradation", name, [*(item for item in DEGRADATIONS if "/" not in item), *PROFILES])
    return DEGRADATIONS[name]


def changes_size(name: str) -> bool:
    """Return whether the step `name` changes the image size. It need not be registered or loadable."""
    unfused = DEGRADATIONS[name].unfused if name in DEGRADATIONS else None
    return StepSpec(name).is_replay or bool(unfused and unfused.changes_size)


def _build_level_range(
    name: str, grid: Iterable[float], unit: str, valid: tuple[float, float] | None
) -> LevelRange:
    """Validate the `name` and `grid` of a user's degradation, and return its level range."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9-]*", name) or name in _RESERVED_NAMES:
        raise InputError(
            f"name must be an unused name of lowercase letters, digits and hyphens; got {name!r}"
        )
    try:
        levels = tuple(float(f"{level:.7g}") for level in islice(grid, MAX_LEVELS + 1))
    except (TypeError, ValueError):
        levels = ()
    is_ordered = list(levels) in (sorted(set(levels)), sorted(set(levels), reverse=True))
    if not 0 < len(levels) <= MAX_LEVELS or not is_ordered or not np.isfinite(levels).all():
        raise InputError(
            f"the grid of {name} needs 1 to {MAX_LEVELS:,} levels, strictly increasing or decreasing"
        )
    level_range = LevelRange(name, unit, valid or (min(levels), max(levels)), levels)
    level_range.validate_levels(levels)
    return level_range


def register_degradation(
    name: str,
    function: ImageFunction,
    grid: Iterable[float],
    *,
    unit: str = "level",
    valid: tuple[float, float] | None = None,
) -> None:
    """Register a function as a degradation, usable wherever a degradation name is accepted.

    Args:
        name: An unused name of lowercase letters, digits and hyphens.
        function: Called as `function(image, level, rng)`, on several threads at once. It takes and returns a
            uint8 (H, W, 3) array. `rng` is a NumPy generator that depends only on the seed, the epoch and the
            sample.
        grid: The default levels, mildest first.
        unit: The name of the level, for tables and plots.
        valid: The (minimum, maximum) level. The default is the range of `grid`.
    """
    level_range = _build_level_range(name, grid, unit, valid)
    if not callable(function):
        raise InputError(f"{name} needs a function of (image, level, rng), not {function!r:.60}")
    DEGRADATIONS[name] = define_unfused(
        replace(level_range, digest=digest_of_function(function)), image_function=function
    )


def _build_kernel_matrix(taps: Callable[[float], Any], level: float) -> np.ndarray:
    """Validate `taps(level)`, and return it as a 2-D kernel that sums to 1."""
    result = taps(level)
    sides = result if isinstance(result, tuple) and len(result) == 2 else (result, result)
    weights = np.outer(*sides) if np.ndim(sides[0]) == 1 else np.array(result, np.float64)
    if weights.ndim != 2 or not all(side % 2 and side <= MAX_KERNEL_SIZE for side in weights.shape):
        raise InputError(
            f"a filter needs an odd number of taps per axis, up to {MAX_KERNEL_SIZE}; got {weights.shape}"
        )
    if not abs(weights).sum() <= MAX_GAIN * weights.sum() or not 0 < weights.sum() < np.inf:
        raise InputError(f"taps must be finite, with a sum above 0 and at least sum(abs(taps)) / {MAX_GAIN}")
    return weights / weights.sum()


def register_filter(
    name: str,
    taps: Callable[[float], Any],
    grid: Iterable[float],
    *,
    unit: str = "level",
    valid: tuple[float, float] | None = None,
    border: str = "nearest",
) -> None:
    """Register a linear filter as a degradation, usable wherever a degradation name is accepted.

    Args:
        name: An unused name of lowercase letters, digits and hyphens.
        taps: Maps a level to a 2-D kernel, a 1-D kernel for both axes, or a tuple of (vertical, horizontal)
            1-D kernels. The weights are normalized to sum to 1.
        grid: The default levels, mildest first.
        unit: The name of the level, for tables and plots.
        valid: The (minimum, maximum) level. The default is the range of `grid`.
        border: The padding mode, "nearest" or "zero".
    """
    level_range = _build_level_range(name, grid, unit, valid)
    check_name("border", border, ("nearest", "zero"))
    try:  # a symmetric, separable blur has a faster kernel
        entry = Degradation(**level_range.to_config(), encode=_make_filter_encoder(taps, border))
        content = entry.encode(entry.validate_levels(level_range.grid)).tobytes()
    except InputError:
        matrices = [_build_kernel_matrix(taps, level) for level in level_range.grid]
        function = partial(
            camera.apply_level_filter,
            partial(_build_kernel_matrix, taps),
            constants.ZERO if border == "zero" else constants.REPEAT,
        )
        entry = define_unfused(
            level_range, batch_function=function, radius=max(max(item.shape) for item in matrices) // 2
        )
        content = repr([border, *(item.tolist() for item in matrices)]).encode()
    DEGRADATIONS[name] = replace(entry, digest=hashlib.sha256(content).hexdigest()[:16])
