"""Adjustments as Python's warnings."""

import warnings
from collections.abc import Iterable

from tokenway.gateway.adjustments import Adjustment


class AdjustmentWarning(UserWarning):
    """A field could not be honoured exactly, and the request was adjusted."""


def warn_of(adjustments: Iterable[Adjustment], stacklevel: int) -> None:
    """Call it on the user's own thread. `stacklevel` counts from the caller, as for `warnings.warn`."""
    for each in adjustments:
        warnings.warn(f"tokenway adjusted {each.field}: {each.cause}", AdjustmentWarning, stacklevel + 1)
