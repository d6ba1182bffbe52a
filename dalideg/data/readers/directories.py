"""Read class directories, with or without split directories above them. docs/data.md has the rules."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from dalideg.base.errors import InputError
from dalideg.data.dataset import Dataset
from dalideg.data.labels import from_named_samples
from dalideg.data.listing import group_by_top_directory, list_images
from dalideg.data.readers.csv_table import MissingHeaderError
from dalideg.data.readers.manifest import METADATA_FILES, read_metadata
from dalideg.data.readers.parquet import has_image_column, read_parquet
from dalideg.data.readers.shards import read_shards
from dalideg.data.source import FileSource
from dalideg.data.split_names import HUB_SPLIT_NAMES, SPLIT_NAMES, identify_splits, tokenize_name

logger = logging.getLogger("dalideg")

ImagesByDirectory = dict[str, list[str]]  # image paths, relative to their directory
_UNLABELED_NAMES = {"unlabeled", "unlabelled"}
_ANNOTATIONS_FILE = "val_annotations.txt"


def read_directory(root: Path, options: Mapping[str, str] | None = None) -> Dataset:
    images, other_files = list_images(root)
    directories = group_by_top_directory(images)
    loose_images = directories.pop("", [])
    options = options or {}
    tables = [name for name in other_files if Path(name).name.lower() in METADATA_FILES]
    shards = [name for name in other_files if name.lower().endswith((".tar", ".tar.gz", ".tgz"))]
    if shards and (not directories or (not tables and _are_assets(directories, shards))):
        if options:
            raise InputError(f"--{min(options)} is for a table, and {root} contains tar shards")
        _warn_skipped(root, images)
        return read_shards(str(root), root, shards)
    parquets = [name for name in other_files if name.lower().endswith(".parquet") and name not in tables]
    if parquets and (not images or (find_spec("pyarrow") and has_image_column(root / parquets[0]))):
        dataset = read_parquet(str(root), root, parquets, options)
        if images:
            logger.warning(
                "Reading the Parquet files of %s. For its image files, pass classes:%s.", root, root
            )
        return dataset
    if (
        len(directories) == 1 and not loose_images and _is_wrapper(directories, other_files)
    ):  # as unzipping leaves it
        logger.warning("Reading %s, since %s contains nothing else.", root / min(directories), root)
        return read_directory(root / min(directories), options)
    if tables:
        try:
            return read_metadata(root, tables, images, options)
        except MissingHeaderError as error:  # such as a table of captions
            if options or tables[0].lower().endswith(".csv"):
                raise
            logger.warning("%s. Reading the directories instead.", error)
    if options:
        raise InputError(
            f"--{min(options)} is for a table, and {root} is a directory; name one with --labels"
        )
    if _ANNOTATIONS_FILE in other_files:
        labels = _read_annotations(root / _ANNOTATIONS_FILE, images)
        return from_named_samples(str(root), {"all": (FileSource(root, images), labels)})
    if not directories:
        if loose_images:
            tables = [name for name in other_files if name.lower().endswith(".csv")]
            hint = f" For labels, name its {tables[0]} as the data." if tables else ""
            logger.warning(
                "%s has no class directories, so its images are of the class %r or have no labels.%s",
                root,
                root.name,
                hint,
            )
        flat = from_named_samples(
            str(root), {"all": (FileSource(root, loose_images), [root.name] * len(loose_images))}, True
        )
        return flat.replace_split_fields(is_flat_directory=True, class_directories=())

    splits = _find_split_directories(root, directories)
    if splits:
        return _read_splits(root, directories, splits, loose_images, other_files)
    for name in _find_unlabeled_directories(directories):
        loose_images += [f"{name}/{image}" for image in directories.pop(name)]
    _check_not_unnamed_splits(root, directories)
    return _read_classes(root, directories, loose_images)


def read_class_directories(root: Path) -> Dataset:
    """Read every subdirectory of `root` as a class, even one with a split's name."""
    directories = group_by_top_directory(list_images(root)[0])
    return _read_classes(root, directories, directories.pop("", []))


def _read_classes(root: Path, directories: ImagesByDirectory, skipped: list[str]) -> Dataset:
    _warn_skipped(root, skipped)
    names = [f"{directory}/{name}" for directory, children in directories.items() for name in children]
    labels = [directory for directory, children in directories.items() for _ in children]
    return from_named_samples(str(root), {"all": (FileSource(root, names), labels)}, are_directories=True)


def _are_assets(directories: ImagesByDirectory, shards: list[str]) -> bool:
    """Return whether the images are one flat directory, such as figures, and not a shard's extract."""
    name, images = min(directories.items())
    is_extract = name in {Path(shard).name.partition(".")[0] for shard in shards}
    return len(directories) == 1 and not _list_subdirectories(images) and not is_extract


def _is_wrapper(directories: ImagesByDirectory, other_files: list[str]) -> bool:
    ((name, images),) = directories.items()
    has_labels_above = any(other.lower() in (*METADATA_FILES, _ANNOTATIONS_FILE) for other in other_files)
    return not identify_splits([name]) and not has_labels_above and all("/" in image for image in images)


def _list_subdirectories(images: list[str]) -> set[str]:
    return group_by_top_directory(images).keys() - {""}


def _make_ambiguity_error(root: Path, cause: str) -> InputError:
    return InputError(
        f"{cause}. If its subdirectories are classes, pass the data as classes:{root}; "
        "if not, put the classes inside train, val and test, or list the files in a manifest"
    )


def _find_split_directories(root: Path, directories: ImagesByDirectory) -> dict[str, str]:
    """Return each split's directory, or {} if a name such as `train` is a class name."""
    empty = [path.name for path in root.iterdir() if path.name.lower() in SPLIT_NAMES and path.is_dir()]
    split_by_name = identify_splits({*directories, *empty})
    other_files = directories.keys() - split_by_name.keys() - _find_unlabeled_directories(directories)
    with_classes = sorted(name for name in split_by_name if _list_subdirectories(directories.get(name, [])))
    if not with_classes:
        if len(split_by_name.keys() & directories.keys()) > 1 and not other_files:
            raise _make_ambiguity_error(
                root,
                f"the images in {root}'s {' and '.join(sorted(split_by_name))} are in no class directory",
            )
        return {}
    if len(split_by_name) == 1 and other_files:
        children = _list_subdirectories(directories[with_classes[0]])
        if len(children) > 1 or children & other_files:
            raise _make_ambiguity_error(
                root, f"{root}'s {with_classes[0]} may be a split, but {min(other_files)} beside it is not"
            )
        return {}
    splits: dict[str, str] = {}
    for name in sorted(split_by_name):
        first = splits.setdefault(split_by_name[name], name)
        if first != name:
            raise InputError(f"{root} has two directories for one split: {first} and {name}")
    return splits


def _find_unlabeled_directories(directories: ImagesByDirectory) -> set[str]:
    """Return test, val and unlabeled directories without classes. `train` may be a class."""
    names = {name for name, split in identify_splits(directories).items() if split != "train"}
    names = {name for name in names if name.lower() not in HUB_SPLIT_NAMES}
    names |= {name for name in directories if _UNLABELED_NAMES & set(tokenize_name(name))}
    return {name for name in names if len(_list_subdirectories(directories[name])) < 2}


def _check_not_unnamed_splits(root: Path, directories: ImagesByDirectory) -> None:
    """Raise InputError if directories have common subdirectories, which may be the classes."""
    parent_by_child: dict[str, str] = {}
    for name in sorted(directories):
        children = _list_subdirectories(directories[name])
        shared = sorted(children & parent_by_child.keys())
        if len(shared) > 1:
            if len(identify_splits(shared)) > 1:
                raise _make_ambiguity_error(root, f"{root} has splits inside its classes")
            cause = (
                f"{root}'s {parent_by_child[shared[0]]} and {name} both contain {shared[0]} and {shared[1]}"
            )
            raise _make_ambiguity_error(root, f"{cause}, so they look like splits with the same classes")
        parent_by_child |= dict.fromkeys(children, name)


def _read_splits(
    root: Path,
    directories: ImagesByDirectory,
    splits: dict[str, str],
    skipped: list[str],
    other_files: list[str],
) -> Dataset:
    samples: dict[str, tuple[FileSource, list[str]]] = {}
    known_classes: set[str] = set()
    for split in [name for name in ("train", "val", "test") if name in splits]:
        directory = splits[split]
        images = directories.pop(directory, [])
        if f"{directory}/{_ANNOTATIONS_FILE}" in other_files:
            labels = _read_annotations(root / directory / _ANNOTATIONS_FILE, images)
        else:
            labels = _get_class_names(images, known_classes)
        names = [f"{directory}/{image}" for image in images]
        if split == "test" and len(splits) > 1 and _is_unlabeled(set(labels), known_classes):
            skipped += names
            continue
        if names and not any(labels):
            raise InputError(
                f"the images in {root / directory} are in no class directory; move them into one"
            )
        skipped += [name for name, label in zip(names, labels, strict=True) if not label]
        names = [name for name, label in zip(names, labels, strict=True) if label]
        samples[split] = FileSource(root, names), [label for label in labels if label]
        known_classes |= set(labels) - {""}
    _warn_skipped(
        root,
        skipped + [f"{directory}/{name}" for directory, children in directories.items() for name in children],
    )
    return from_named_samples(str(root), samples, are_directories=True)


def _get_class_names(images: list[str], known_classes: set[str]) -> list[str]:
    """Return each image's class directory, or "". Descend into a single wrapper directory."""
    groups = group_by_top_directory(images)
    if (
        len(groups) == 1
        and not groups.keys() & {"", *known_classes}
        and all(name.count("/") > 1 for name in images)
    ):
        return _get_class_names(groups[min(groups)], known_classes)
    return [name.partition("/")[0] if "/" in name else "" for name in images]


def _is_unlabeled(labels: set[str], known_classes: set[str]) -> bool:
    """Return whether a test directory is flat, or has one subdirectory that is not a known class."""
    return len(labels) == 1 and min(labels).casefold() not in {name.casefold() for name in known_classes}


def _read_annotations(annotations: Path, names: list[str]) -> list[str]:
    rows = [line.split() for line in annotations.read_text("utf-8-sig").splitlines()]
    listed = {row[0]: row[1] for row in rows if len(row) >= 2}
    files = [name.rpartition("/")[2] for name in names]
    if unmatched := sorted(listed.keys() ^ set(files)):
        raise InputError(
            f"{annotations} and the images beside it differ in {len(unmatched)} names, such as {unmatched[0]}"
        )
    return [listed[file] for file in files]


def _warn_skipped(root: Path, names: list[str]) -> None:
    if names:
        logger.warning(
            "Left out %d images that are in no class directory, such as %s.", len(names), root / min(names)
        )
