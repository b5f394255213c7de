"""Recognise split names, and select one of the splits that a data set has."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from uapjax.errors import InputError

log = logging.getLogger("uapjax")
# Each spelling of a split, and its canonical name. Throughout this package "" means "no split".
SPLIT_ALIASES = {
    **dict.fromkeys(["training", "train"], "train"),
    **dict.fromkeys(["testing", "test", "t10k"], "test"),
    **dict.fromkeys(["validation", "valid", "val"], "validation"),
    "extra": "extra",
}
_SPLIT_TOKEN = re.compile(
    rf"(?<![a-z])[xy]?({'|'.join(SPLIT_ALIASES)})(?:set|data|images|labels|[xy])?(?![a-z])"
)


def infer_split(filename: str) -> str:
    """Return the canonical name of the last split that `filename` mentions, or ""."""
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", filename).lower()
    aliases = _SPLIT_TOKEN.findall(snake_case_name)
    if aliases:
        return SPLIT_ALIASES[aliases[-1]]
    return "train" if "data_batch" in filename else ""  # CIFAR-10's training files


class SplitRequest(NamedTuple):
    """The `split` and `held_out` arguments of `load_data`. `split` takes precedence."""

    split: str | None = None
    held_out: bool = False

    def select_split(self, available_splits: Mapping[str, str], name: str) -> str:
        """Return the key of `available_splits` that satisfies this request.

        `available_splits` maps canonical split names to their file or array names. Those names and
        `name`, the name of the data set, are used only in messages.
        """
        split_list = ", ".join(sorted(filter(None, available_splits)))
        if self.split is not None:
            split = SPLIT_ALIASES.get(self.split.lower())
            if split is not None and split in available_splits:
                return split
            if split_list:
                raise InputError(f"{name} has no split {self.split!r}; it has {split_list}")
            raise InputError(
                f"{name} has no splits, but split={self.split!r}; "
                "pass the directory or file of that split instead"
            )
        for split in ("test", "validation", "") if self.held_out else ("train", ""):
            if split in available_splits:
                return split
        if len(available_splits) > 1:
            raise InputError(f"{name} has the splits {split_list}; choose one with --split")
        ((split, location),) = available_splits.items()
        role = "held-out" if self.held_out else "training"
        log.warning("%s has no %s split; using %s", name, role, location)
        return split
