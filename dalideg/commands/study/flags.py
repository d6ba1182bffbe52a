"""The settings of `dalideg study`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from dalideg.base.errors import InputError, check_integer, check_name, check_range
from dalideg.base.flags import IMPLICIT_FLAG_VALUES, parse_flags
from dalideg.base.recipes import merge_configs
from dalideg.base.settings import unflatten_settings


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """Train and sweep a grid of runs, and report on them. Any flag of train, or --eval.FLAG, overrides it.

    Attributes:
        file: A study's YAML file, or the name of a built-in one, such as endo-table2.
        out: Default: runs/ and the study's name, with a suffix for each different set of overrides.
        dry_run: List the runs, and do nothing.
        jobs: Runs at a time. Default: one on a CPU, and on each GPU one, or more while it is underused.
        gpus_per_run: The fraction of a GPU that a run takes, such as 0.25 for four runs on each GPU.
        executor: local, or ray for the cluster at $RAY_ADDRESS, or for a local one if that is unset.
        cell: Run only the cell with this index, counted from 0, as in a Slurm job array.
    """

    file: str
    out: str | None = None
    dry_run: bool = False
    jobs: int | None = None
    gpus_per_run: float | None = None
    executor: str = "local"
    cell: int | None = None

    def __post_init__(self) -> None:
        check_integer("jobs", 1 if self.jobs is None else self.jobs, 1, 256)
        check_range("gpus_per_run", 1 if self.gpus_per_run is None else self.gpus_per_run, 0.01, 1)
        check_name("executor", self.executor, ("local", "ray"))
        if self.cell is not None and (self.jobs or self.gpus_per_run or self.executor != "local"):
            raise InputError("cell runs in this process, so it excludes jobs, gpus_per_run and executor")


@dataclass(frozen=True)
class StudyRequest:
    settings: StudySettings
    overrides: list[tuple[str, str]]  # the train and eval flags, as (name, value)


def parse_study(arguments: Sequence[str]) -> StudyRequest:
    """Separate the flags of `study` from the overrides of train and eval settings."""
    study_flags = {"help", *(field.name for field in fields(StudySettings))}
    study_arguments = []
    overrides = []
    words = list(arguments)
    while words:
        word = words.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or name in study_flags:
            study_arguments.append(word)
        elif equals or (words and not words[0].startswith("--")):
            overrides.append((name, value if equals else words.pop(0)))
        else:
            overrides.append((name, IMPLICIT_FLAG_VALUES.get(name.removeprefix("eval."), "true")))
    return StudyRequest(
        unflatten_settings(
            StudySettings, merge_configs(*parse_flags("study", StudySettings, study_arguments))
        ),
        overrides,
    )
