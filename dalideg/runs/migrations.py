"""Every upgrade of a stored format. Each is applied on load, and writes the old defaults out explicitly."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dalideg.base.files import FORMAT_VERSION, check_format_version
from dalideg.degradations.user_code import DIGEST_LENGTH

# Format 1 had no manifest. There, each key is a marker file that implies ownership of the listed files.
_FORMAT_1_FILES = {
    "config.yaml": "model.safetensors best.safetensors state.pt log.csv held_out.json "
    "bad_files.csv study.json",
    "sweep.json": "curve.csv curve.png grid.csv intervals.csv images.npz crops.npz bad_files_in_sweep.csv",
    "report.json": "report.html",
}


def migrate_recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a stored config.yaml that describes a new run. Format 1 implies `decay_all`."""
    if "format_version" not in config:
        return dict(config)
    check_format_version(config["format_version"], "the config")
    decay_all = config["format_version"] == 1 if config.get("decay_all") is None else config["decay_all"]
    return {**config, "decay_all": decay_all, "format_version": FORMAT_VERSION}


def migrate_run_config(
    config: Mapping[str, Any], get_scale: Callable[[], int | None] = lambda: None
) -> dict[str, Any]:
    """Upgrade the config.yaml of an existing run. `get_scale` returns the scale of its restorer, if known."""
    migrated = migrate_recipe(config)
    if config.get("format_version") == 1:
        migrated["hold_out_copies"] = False  # its hold-out depended on file names alone
        if config.get("task") == "restore" and not config.get("scale") and (get_scale() or 1) > 1:
            migrated["scale"] = get_scale()  # a paired layout implied it
    return migrated


def migrate_run_identity(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Accept a plug-in's current digest in place of one from the shorter hash, which cannot be recomputed."""
    outdated = {
        name: value
        for name, value in current.items()
        if name.endswith("filter's data")
        and name in stored
        and len(stored[name]) < len(value) == DIGEST_LENGTH
    }
    return {**stored, **outdated}


def migrate_sweep_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Mark GPU sweeps of format 1, which DALI resized, so that new rows do not join them."""
    migrated = {key: value for key, value in metadata.items() if (key, value) != ("resize", "fused")}
    if metadata.get("format_version") == 1 and metadata.get("device") == "cuda":
        migrated["resize"] = "dali"
    return migrated


def migrate_sweep_method(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Adopt the model's current code digest for a sweep that was stored without one."""
    code_digest = {key: value for key, value in current["model"].items() if key == "code"}
    return {**stored, "model": code_digest | stored["model"]}


def list_files_without_manifest(directory: Path) -> list[str]:
    """Return the files that dalideg wrote in a directory that has no manifest."""
    names = []
    for marker, companions in _FORMAT_1_FILES.items():
        text = (directory / marker).read_text(errors="replace") if (directory / marker).is_file() else ""
        is_run = "\nformat_version: " in text and "\ndegrade_at: " in text
        if is_run or text.startswith('{\n  "format_version": '):
            names += [marker, *companions.split()]
            with suppress(ValueError):
                names += json.loads(text).get("files", [])  # report.json lists the report's files
    return [name for name in names if (directory / name).is_file()]
