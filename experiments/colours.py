"""One colour for each variant, the same in every figure."""

import itertools
from collections.abc import Iterable

from matplotlib import colormaps
from matplotlib.colors import to_hex
from variants import PAPER_VARIANTS

PALETTE = [
    to_hex(colormaps[name](i))
    for name, indices in (("tab10", range(10)), ("tab20b", range(0, 20, 2)))
    for i in indices
]


def variant_colours(labels: Iterable[str]) -> dict[str, str]:
    """The paper's variants have fixed colours. Other labels take the remaining ones, in sorted order."""
    others = sorted(set(labels) - set(PAPER_VARIANTS))
    remaining = itertools.cycle(PALETTE[len(PAPER_VARIANTS) :][::-1])
    return dict(zip(PAPER_VARIANTS, PALETTE, strict=False)) | dict(zip(others, remaining, strict=False))
