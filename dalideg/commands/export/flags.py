"""The settings of `dalideg export`."""

from dataclasses import dataclass

from dalideg.base.errors import InputError, check_name
from dalideg.evaluation.settings import LevelSettings, SampleSettings


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Export a run's model, or the images that a sweep sees.

    Attributes:
        what: model or data.
        run: The run directory.
        out: A new or empty directory.
        data: Default: the run's.
        checkpoint: last, or best by the validation split.
        model: For data without a run: the timm/NAME whose resize and crop to use.
        formats: For a model: onnx, pt2 or both.
        device: auto, cpu, cuda or cuda:N.
        plugin: Python files to run first, which may register degradations. Default: the run's.
        trust_code: Execute the Python files that an untrusted run names.
    """

    what: str = ""
    run: str | None = None
    out: str
    data: str | None = None
    checkpoint: str = "last"
    model: str | None = None
    formats: list[str] | None = None
    device: str = "auto"
    plugin: list[str] | None = None
    trust_code: bool = False
    samples: SampleSettings
    degradation: LevelSettings

    def __post_init__(self) -> None:
        if self.what not in ("model", "data"):
            raise InputError(f"export must be followed by model or data; got {self.what!r}")
        if not self.run and (self.what == "model" or not self.data):
            raise InputError("pass a run directory" + (", or --data" if self.what == "data" else ""))
        if self.degradation.grid:
            raise InputError("--grid cannot be exported; list the levels with --levels")
        for name in self.formats or ():
            check_name("format", name, ("onnx", "pt2"))
