"""Recognize split names in the names of directories and files."""

import re
from collections.abc import Iterable

from dalideg.base.errors import check_name

STANDARD_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# The Hugging Face Hub's other names. They are common words, so the standard names take precedence.
HUB_SPLIT_NAMES = {"dev": "val", "eval": "test", "evaluation": "test"}
SPLIT_NAMES = STANDARD_SPLIT_NAMES | HUB_SPLIT_NAMES
_IGNORED_WORDS = {"set", "data", "dataset", "images", "imgs", "split"}


def normalize_split_name(name: str) -> str:
    check_name("split", name.lower(), [*SPLIT_NAMES, "all"])
    return SPLIT_NAMES.get(name.lower(), "all")


def tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def find_split_words(name: str) -> list[str]:
    """Return the words of `name` that name a split."""
    words = tokenize_name(name)
    return [word for word in words if word in STANDARD_SPLIT_NAMES] or [
        word for word in words if word in HUB_SPLIT_NAMES
    ]


def identify_splits(siblings: Iterable[str]) -> dict[str, str]:
    """Map the names in `siblings` that denote a split to that split.

    Such a name has one split keyword, and optionally a number or a word such as `set`. Other words are
    allowed if a sibling has the same words with another keyword, as `seg_train` and `seg_test` do.
    """
    by_other_words: dict[tuple[str, ...], dict[str, str]] = {}
    for name in siblings:
        words = [word for word in tokenize_name(name) if word not in _IGNORED_WORDS]
        keywords = find_split_words(name)
        if len(keywords) == 1:
            other_words = tuple(word for word in words if word not in keywords)
            by_other_words.setdefault(other_words, {})[name] = SPLIT_NAMES[keywords[0]]
    splits: dict[str, str] = {}
    for other_words, candidates in by_other_words.items():
        if not other_words or len(set(candidates.values())) > 1:
            splits |= candidates
    return splits
