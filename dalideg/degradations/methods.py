"""Training methods: presets of augmentation settings. The first five are Table 1 of Endo (2024)."""

from dataclasses import dataclass, replace
from typing import Any

from dalideg.base.errors import check_integer, check_name, check_range

BOX_TYPES = ("none", "erase", "cutblur", "cutout")


@dataclass(frozen=True)
class Method:
    share_degraded: float | None  # None counts the clean image as one more level
    clean_box: str = "none"
    degraded_box: str = "none"
    box_prob: float = 1.0
    cutout: int = 8  # the side of a cutout box, in pixels

    def __post_init__(self) -> None:
        if self.share_degraded is not None:
            check_range("share_degraded", self.share_degraded, 0, 1)
        check_name("clean_box", self.clean_box, BOX_TYPES)
        check_name("degraded_box", self.degraded_box, BOX_TYPES)
        check_range("box_prob", self.box_prob, 0, 1)
        check_integer("cutout", self.cutout, 1, 1 << 16)

    def get_degraded_probability(self, level_count: int) -> float:
        """Return the probability that a sample is degraded, given the number of levels."""
        return level_count / (level_count + 1) if self.share_degraded is None else self.share_degraded

    @property
    def degrades(self) -> bool:
        return self.share_degraded != 0 or (self.clean_box == "cutblur" and self.box_prob > 0)

    def canonicalize(self) -> "Method":
        """Return the equivalent method in which every setting without an effect has its default value."""
        clean_box = self.clean_box if self.box_prob and self.share_degraded != 1 else "none"
        degraded_box = self.degraded_box if self.box_prob and self.share_degraded != 0 else "none"
        boxes = {clean_box, degraded_box}
        box_prob = self.box_prob if boxes != {"none"} else 1.0
        cutout = self.cutout if "cutout" in boxes else Method.cutout
        return Method(self.share_degraded, clean_box, degraded_box, box_prob, cutout)


METHODS = {
    "clean": Method(0.0),
    "mixed": Method(None),
    "mixed-erase": Method(None, "erase", "erase"),
    "cutblur": Method(0.5, "cutblur", "cutblur"),
    "erase-cutblur": Method(0.5, "erase", "cutblur"),
    "degraded": Method(1.0),
}


def find_method(name: str, **settings: Any) -> Method:
    """Return the preset `name`, overridden by each of `settings` that is not None."""
    check_name("method", name, METHODS)
    return replace(METHODS[name], **{key: value for key, value in settings.items() if value is not None})
