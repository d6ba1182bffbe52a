"""The settings common to `predict` and `restore`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ApplySettings:
    """Settings of the commands that apply a run's model to files.

    Attributes:
        run: The run directory.
        images: Image files, or directories of them.
        checkpoint: last, or best by the validation split.
        model: The model's file.py:factory, if that has moved since training.
        device: auto, cpu, cuda or cuda:N.
        on_bad: error fails on an unreadable image file; skip omits it, with a warning.
        trust_code: Execute the Python files that an untrusted run names.
    """

    run: str
    images: list[str]
    checkpoint: str = "last"
    model: str | None = None
    device: str = "auto"
    on_bad: str = "error"
    trust_code: bool = False
