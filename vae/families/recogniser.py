"""What a family gives, for each direction, to be found among a file's weights."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..network.description import Description
from ..network.recipes import Shape

Shapes = Mapping[str, Shape]
Config = Mapping[str, Any] | None
"""What the file or the host says about the VAE beyond its weights."""


class Recogniser(NamedTuple):
    keys: re.Pattern[str]
    """The names that belong to this half. Each must be in the description with the same shape, and the reverse."""
    original_name: Callable[[str], str]
    """The description's name for a key, which may be in another naming, such as diffusers'."""
    describe_like: Callable[[Shapes, Config], Description | None]
    """The description at the widths that the shapes suggest, or None if they are plainly of another family."""
