"""`dalideg profile`: estimate each production image's levels, check their replay, and write the results."""

import shlex
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pandas as pd
import torch

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.base.files import encode_bad_files_csv, encode_dataframe_csv, encode_json
from dalideg.base.outputs import find_unused_run_directory
from dalideg.base.plugins import load_plugins
from dalideg.commands.profile.flags import ProfileSettings
from dalideg.commands.profile.model import build_observer, check_above_chance
from dalideg.commands.stored_run import list_training_directories
from dalideg.data.readers import list_data_directories, open_data
from dalideg.data.split import Split
from dalideg.degradations.replay import LEVELS_FILE
from dalideg.degradations.syntax import REPLAY_PREFIX, check_replay_directory
from dalideg.evaluation.samples import sample_stratified_ids
from dalideg.loading.cache import ImageCache
from dalideg.profiling.coverage import format_covering_flags
from dalideg.profiling.estimator import build_training_set, fit_estimator
from dalideg.profiling.levels import estimate_levels, sample_sizes
from dalideg.profiling.replay_check import ReplayCheck, check_replay
from dalideg.profiling.tiles import get_tile_count
from dalideg.report.profile_page import describe_profile, render_profile_page
from dalideg.runs.output_directory import OutputDirectory

PAGE_FILE = "profile.html"
SUMMARY_FILE = "profile.json"
BAD_FILES_CSV = "bad_files_in_profile.csv"


def _open_production_split(settings: ProfileSettings) -> Split:
    dataset = open_data(settings.data, settings.data_root)
    if dataset.undivided is None and len(dataset.splits) > 1:
        raise InputError(
            f"--data must be one set of images, but {dataset.name} has the splits "
            f"{' and '.join(dataset.splits)}; name the directory of one"
        )
    split = dataset.undivided or next(iter(dataset.splits.values()))
    if split.source.short_side:
        raise InputError(f"{dataset.name} is a downscaled pack, which hides the levels; use its source data")
    return split.without_labels()


def _estimate_production_levels(
    settings: ProfileSettings, production: ImageCache, reference: ImageCache
) -> pd.DataFrame:
    sizes = sample_sizes(production)
    tile_count = get_tile_count(sizes)
    with torch.autocast(reference.device.type, enabled=False):  # the model's precision does not apply
        examples = build_training_set(
            reference, sizes.min(axis=1), tile_count, settings.fit_examples, settings.seed
        )
        return estimate_levels(fit_estimator(*examples, settings.seed), production, tile_count)


def _encode_summary(settings: ProfileSettings, covering_flags: str | None, check: ReplayCheck) -> bytes:
    model = check.model and {"name": settings.model, **msgspec.to_builtins(check.model)}
    if model and check.is_different:
        model["expected_accuracy"] = None
    return encode_json(
        {
            "covering_flags": covering_flags,
            "replay_differs": check.is_different,
            "appearance": msgspec.to_builtins(check.appearance),
            "model": model,
        }
    )


def run(settings: ProfileSettings) -> None:
    path = Path(settings.out).expanduser() if settings.out else find_unused_run_directory("profile")
    check_replay_directory(str(path.absolute()))
    device = resolve_device(settings.device)
    load_plugins(settings.plugin)
    input_directories = list_training_directories(settings.model)
    for name in (settings.data, settings.reference):
        input_directories += list_data_directories(name, settings.data_root)
    out = OutputDirectory(path, input_directories)
    out.check_replaceable(LEVELS_FILE, PAGE_FILE, SUMMARY_FILE, BAD_FILES_CSV)
    production = ImageCache(_open_production_split(settings), device, settings.on_bad, cache_gb=0)
    with ExitStack() as cleanup:
        observer, split = build_observer(settings, device, cleanup)
        cleanup.enter_context(out.lock())
        reference = ImageCache(split, device, settings.on_bad, cache_gb=0)
        print(f"Profiling {len(production.split):,} images, with {len(split):,} reference images")
        levels = _estimate_production_levels(settings, production, reference)
        reference_ids = sample_stratified_ids(split, settings.limit, settings.seed)
        check = check_replay(observer, levels, production, reference, reference_ids, settings.limit)
        check_above_chance(observer.classifier, check)
        covering_flags = format_covering_flags(levels, sample_sizes(reference))
        page = render_profile_page(
            levels, check, covering_flags, production if settings.pictures else None, settings.model
        )
        out.write(LEVELS_FILE, encode_dataframe_csv(levels.astype({"jpeg": "Int64"})))
        out.write(SUMMARY_FILE, _encode_summary(settings, covering_flags, check))
        out.write(PAGE_FILE, page.encode())
        if bad_files := production.bad_files | reference.bad_files:
            out.write(BAD_FILES_CSV, encode_bad_files_csv(bad_files))
        else:
            out.remove(BAD_FILES_CSV)
    print(*describe_profile(levels, check), sep="\n")
    print(f"\nTo replay these levels: --degradation {shlex.quote(REPLAY_PREFIX + str(path))}")
    if covering_flags:
        print(f"To sweep their range: {covering_flags}")
    print(f"Saved {LEVELS_FILE}, {SUMMARY_FILE} and {PAGE_FILE} in {path}")
