"""Make every figure and every table of results in the docs again, from the committed CSV files.

    python experiments/redraw.py

Each folder of experiments/results has a study.toml, which says what made its data and how to show it. In a
page, the lines between `<!-- KIND STUDY OPTIONS -->` and `<!-- end -->` are written by this command.
"""

import base64
import json
import re
import shlex
import sys
import tomllib
from functools import cache
from pathlib import Path

import figure1
import pandas as pd
import plot
import tyro
from matplotlib.figure import Figure
from toolkit import comparison, pictures
from toolkit.curves import RESULTS
from toolkit.final_returns import NOTES, returns_table
from toolkit.published import headline_table, published_table
from toolkit.scripts import ROOT

BLOCK = re.compile(r"^(<!-- (\w+) ([^\n]+) -->\n).*?^(?=<!-- end -->)", re.MULTILINE | re.DOTALL)


def study(name: str) -> dict:
    return tomllib.loads((RESULTS / name / "study.toml").read_text("utf-8"))


@cache
def curves(*names: str) -> pd.DataFrame:
    return plot.read(plot.Options(tuple(RESULTS / name / "curves.csv" for name in names)))


def plot_options(words: list[str]) -> plot.Options:
    return tyro.cli(plot.Options, args=words)


def block(kind: str, words: list[str]) -> str:
    """`words` are the names of studies, and then flags of plot.py."""
    options = plot_options(words)
    names = [str(source) for source in options.sources]
    if kind == "commands":
        parts = [part for name in names for part in study(name)["made_by"]]
        return "```bash\n" + "".join(f"{part['command'].strip()}\n" for part in parts) + "```\n"
    if kind == "figure1":
        return figure1.summary(pd.read_csv(RESULTS / names[0] / "figure1.csv"))
    if kind == "published":
        return published_table({name: curves(name) for name in names})
    table = curves(*names)
    table = table[table["variant"].isin(options.variants)] if options.variants else table
    if kind == "headline":
        return headline_table(table)
    if kind == "returns":
        return returns_table(table).removesuffix(f"\n{NOTES}")
    results = comparison.contests(table, str(options.baseline), plot.column(options.score), options.window)
    if kind == "aggregate":
        return comparison.aggregate_table(results)
    return comparison.comparison_table([it for it in results if it.rivals], plot.column(options.score))


def lesson_picture(tag: str) -> bytes:
    cells = json.loads((ROOT / "docs/lesson.ipynb").read_bytes())["cells"]
    (cell,) = [cell for cell in cells if tag in cell["metadata"].get("tags", [])]
    return base64.b64decode(
        next(filter(None, (output["data"].get("image/png") for output in cell["outputs"])))
    )


def everything() -> dict[Path, plot.Content]:
    files: dict[Path, plot.Content] = {ROOT / "docs/idea.png": lesson_picture("readme")}
    for folder in sorted(path.parent for path in RESULTS.glob("*/study.toml")):
        if (folder / "figure1.csv").exists():
            files[folder / "figure1.png"] = figure1.draw(pd.read_csv(folder / "figure1.csv"))
        else:
            options = plot_options([folder.name, *shlex.split(study(folder.name).get("plot", ""))])
            files |= {
                folder / name: item for name, item in plot.outputs(curves(folder.name), options).items()
            }
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text("utf-8")
        files[page] = BLOCK.sub(lambda match: match[1] + block(match[2], shlex.split(match[3])), text)
    return files


def is_current(path: Path, content: plot.Content) -> bool:
    if isinstance(content, Figure):
        return pictures.is_current(content, path)
    if not path.exists():
        return content is None
    return content == (path.read_bytes() if isinstance(content, bytes) else path.read_text("utf-8"))


def redraw(check: bool = False) -> None:
    """Write each figure and table that is out of date.

    Args:
        check: Write nothing, and fail if any is out of date.
    """
    stale = {
        str(path.relative_to(ROOT)): item for path, item in everything().items() if not is_current(path, item)
    }
    if check and stale:
        sys.exit(f"error: out of date, so run experiments/redraw.py: {', '.join(stale)}")
    plot.write(stale, ROOT)
    print(f"Wrote {', '.join(stale)}" if stale else "Everything is up to date")


if __name__ == "__main__":
    tyro.cli(redraw)
