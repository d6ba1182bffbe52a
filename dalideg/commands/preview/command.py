"""`dalideg preview`: show the unnormalized network inputs of a sweep and of each training method."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.base.files import encode_figure, write_atomically
from dalideg.base.outputs import check_new_file, find_unused_run_directory
from dalideg.base.plugins import load_plugins
from dalideg.commands.preview.flags import PreviewSettings
from dalideg.data.readers import list_data_directories, open_data
from dalideg.degradations.level_range import INTERVAL_COUNT
from dalideg.degradations.levels import encode_chain_levels
from dalideg.degradations.methods import METHODS
from dalideg.degradations.mixtures import Chain, resolve_mixture
from dalideg.degradations.plan import Plan, build_clean_plan, build_level_plan
from dalideg.degradations.syntax import remove_replay_parents
from dalideg.evaluation.plots import format_level
from dalideg.kernels import rng
from dalideg.loading.augment import Augment
from dalideg.loading.cache import ImageCache
from dalideg.loading.crop_config import resolve_crop_config
from dalideg.loading.pipeline import BatchPipeline, WindowSampler
from dalideg.tasks.classify.base import resolve_digits_size

MAX_LEVELS = 40


def _select_levels(chain: Chain, levels: list[float] | None) -> tuple[float, ...]:
    """Return `levels` in order of severity. The default is the most severe level of each interval."""
    scale = chain.scale
    return scale.sort_by_severity(
        levels or [interval[0 if scale.is_descending else -1] for interval in scale.intervals.values()]
    )


def render_preview_rows(settings: PreviewSettings) -> tuple[np.ndarray, list[str], dict[str, np.ndarray]]:
    """Return the sample ids, their class names, and the images of each row by label."""
    load_plugins(settings.plugin)
    mixture = resolve_mixture(settings.degradation)
    levels = settings.levels if mixture.has_single_unit or len(mixture.chains) == 1 else None
    if len(mixture.chains) * INTERVAL_COUNT > MAX_LEVELS and mixture.has_single_unit:
        levels = levels or [3]  # the middle severity of each corruption
    selected = [(chain, level) for chain in mixture.chains for level in _select_levels(chain, levels)]
    if len(selected) > MAX_LEVELS:
        raise InputError(f"a preview shows at most {MAX_LEVELS} levels; got {len(selected)}")
    rng.check_seed("seed", settings.seed)
    dataset = open_data(
        resolve_digits_size(settings.data, settings.image_size, settings.crop), settings.data_root
    )
    print(dataset.summary())
    split = dataset.split("train")
    crop_config = resolve_crop_config(split, settings.crop, settings.image_size)
    feed = BatchPipeline(
        ImageCache(split, resolve_device(settings.device), cache_gb=0),
        crop_config,
        settings.engine,
        settings.degrade_at,
        mixture.changes_size,
    )
    ids = rng.random_permutation(len(split), settings.seed, rng.SHUFFLE, 0)[: settings.count]

    def render_row(plan: Callable[[np.ndarray], Plan], windows: WindowSampler | None = None) -> np.ndarray:
        parts = (feed.render(chunk, plan(chunk.ids), None) for chunk in feed.iterate_resized([ids], windows))
        return torch.cat([torch.as_tensor(part) for part in parts]).cpu().numpy()

    rows = {"clean": render_row(build_clean_plan)}
    for chain, level in selected:
        name = f"{chain.name} " if len(mixture.chains) > 1 else ""
        fixed = encode_chain_levels(chain, chain.get_step_levels(level))
        rows[name + format_level(chain.scale, level)] = render_row(partial(build_level_plan, *fixed, seed=0))
    for method in METHODS:
        augment = Augment(
            settings.degradation, method, seed=settings.seed, flip=dataset.mirrorable, levels=settings.levels
        )
        plan = partial(
            augment.plan, epoch=0, sizes=np.array([crop_config.size]), padded=crop_config.crop == "pad"
        )
        rows[f"method {method}"] = render_row(
            plan, partial(crop_config.sample_training_windows, seed=settings.seed, epoch=0)
        )
    return ids, [split.classes[label] for label in split.labels[ids]], rows


def run(settings: PreviewSettings) -> None:
    output_path = (
        Path(settings.out).expanduser()
        if settings.out
        else find_unused_run_directory("preview") / "preview.png"
    )
    if output_path.suffix.lower() != ".png":
        raise InputError(f"out must name a .png file, not {output_path}")
    check_new_file(output_path, list_data_directories(settings.data, settings.data_root))
    _, class_names, rows = render_preview_rows(settings)
    figure = Figure(figsize=(2 + 1.2 * len(class_names), 0.6 + 1.2 * len(rows)), layout="constrained")
    figure.suptitle(remove_replay_parents(settings.degradation), parse_math=False)
    grid = figure.subplots(
        len(rows), len(class_names), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for axes_row, (label, images) in zip(grid, rows.items(), strict=True):
        axes_row[0].set_ylabel(label.replace("method ", "method\n"), rotation=0, ha="right", va="center")
        for axes, image in zip(axes_row, images, strict=True):
            axes.imshow(image, interpolation="nearest")
    for axes, name in zip(grid[0], class_names, strict=True):
        axes.set_title(name.encode(errors="replace").decode()[:16], fontsize=9, parse_math=False)
    # At least one figure pixel per image pixel, so that no noise is averaged away
    write_atomically(
        output_path, encode_figure("png", figure, dpi=min(max(*rows["clean"].shape[1:3], 100), 512))
    )
    print(f"Saved {output_path}")
