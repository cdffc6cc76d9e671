"""One colour for each variant, the same in every figure."""

import itertools
from collections.abc import Iterable

from matplotlib import colormaps
from matplotlib.colors import to_hex
from variants import PAPER_VARIANTS

# tab20b holds four shades each of five hues. This order visits every hue before it repeats one.
SHADES = [4 * hue + shade for shade in (0, 2, 1, 3) for hue in range(5)]
PALETTE = [to_hex(colour) for colour in (*colormaps["tab10"](range(10)), *colormaps["tab20b"](SHADES))]


def variant_colours(labels: Iterable[str]) -> dict[str, str]:
    """The paper's variants have fixed colours. Other labels take the remaining ones, in sorted order."""
    names = [*PAPER_VARIANTS, *sorted(set(labels) - set(PAPER_VARIANTS))]
    return dict(zip(names, itertools.cycle(PALETTE)))
