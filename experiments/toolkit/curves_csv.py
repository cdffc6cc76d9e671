"""curves.csv. Every row stands alone, so that it survives a spreadsheet's sorting and trimming."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from toolkit.run_logs import METRICS, settings_text
from toolkit.scripts import UNRECORDED

KEYS = ["env_id", "variant", "seed", "total_timesteps", "finished", "global_step"]
SETTING = "setting/"


def as_text(text: str) -> str:
    """A spreadsheet may take anything else for a formula, a number or a date. Reading drops the quote."""
    return text if re.match(r"(?i)(?!true$|false$|null$|nan$|infinity$)[a-z_]", text) else f"'{text}"


def to_cell(value: Any) -> str:
    return as_text(value) if isinstance(value, str) else json.dumps(value)


def from_cell(cell: str) -> Any:
    try:
        return json.loads(cell.lower() if cell.lower() in ("true", "false", "null") else cell or "null")
    except ValueError:
        if re.fullmatch(r"-?[\d.,]+(E-?\d+)?", cell):
            raise ValueError(f"the setting {cell} is not a plain number; use a decimal point") from None
        return cell.removeprefix("'")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    metrics = [name for name in table if name not in {*KEYS, "settings", "label"}]
    cells = {
        text: {SETTING + name: to_cell(value) for name, value in json.loads(text).items()}
        for text in table["settings"].unique()
    }
    rows = table.assign(env_id=table["env_id"].map(as_text), variant=table["variant"].map(as_text))
    rows = rows[[*KEYS, *metrics, "settings"]].rename(columns={name: as_text(name) for name in metrics})
    rows = rows.join(pd.DataFrame.from_dict(cells, orient="index").sort_index(axis="columns"), on="settings")
    rows.drop(columns="settings").to_csv(path, index=False, float_format="%.6g", encoding="utf-8-sig")


def write_compact_csv(table: pd.DataFrame, path: Path) -> None:
    """Format 1's layout, which is half the size: settings stand on a run's first row only."""
    for name in [*table["env_id"].unique(), *table["variant"].unique()]:
        if as_text(name) != name:  # this layout has no way to quote it
            raise ValueError(f"a spreadsheet would not take the name {name} for text")
    later_rows = table.duplicated(["env_id", "variant", "seed", "settings"])
    rows = table[[*KEYS, *METRICS.values()]].assign(settings=table["settings"].mask(later_rows))
    rows.to_csv(path, index=False, float_format="%.6g")


def require(cells: pd.Series, valid: pd.Series, kind: str) -> None:
    if not valid.all():
        index = valid.idxmin()
        raise ValueError(f"line {index + 2} has '{cells[index]}' as its {cells.name}, which must be {kind}")


def format_1_settings(rows: pd.DataFrame) -> pd.Series:
    """Format 1 has one JSON cell on a run's first row. If that is gone, the variant's other runs may tell."""
    settings = rows["settings"].mask(rows["settings"] == "")
    for keys in (["env_id", "variant", "seed"], ["env_id", "variant"]):
        groups = settings.groupby([rows[key] for key in keys])
        settings = settings.fillna(groups.transform("first").where(groups.transform("nunique") == 1))
    # One seed under several settings can be told apart only while its rows are in the order written.
    seeds = [rows[key] for key in ("env_id", "variant", "seed")]
    in_order = rows["global_step"].diff().gt(0) & rows.index.to_series().diff().eq(1) | (
        rows["settings"] != ""
    )
    several = settings.groupby(seeds[:2]).transform("nunique") > 1
    filled = settings.groupby(seeds).ffill()
    sure = ~(several & settings.isna()) | (in_order.groupby(seeds).transform("all") & filled.notna())
    require(rows["settings"], sure, "filled in once rows are moved, as this variant has several")
    texts = filled.fillna("{}")
    return texts.map(
        {text: settings_text({"code": UNRECORDED} | json.loads(text)) for text in texts.unique()}
    )


def read_csv(path: Path) -> pd.DataFrame:
    options: dict[str, Any] = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False}
    rows = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", **options).fillna("")
    rows = rows.rename(columns=str.strip).apply(lambda column: column.str.strip())
    rows = rows.loc[(rows != "").any(axis="columns"), ~rows.columns.str.startswith("Unnamed")]
    if missing := [name for name in [*KEYS, "episodic_return"] if name not in rows]:
        raise ValueError(f"its first line must name the columns, and lacks {', '.join(missing)}")

    for name in ("env_id", "variant"):
        require(rows[name], rows[name] != "", "a name; delete any total or note")
    for name in ("seed", "total_timesteps", "global_step"):
        whole = rows[name].str.fullmatch(r"\d+(\.00?)?|\d(\.\d+)?[eE]\+?\d+")
        require(rows[name], whole, "a whole number with no separators")
        rows[name] = rows[name].astype(float).astype(int)
    require(rows["finished"], rows["finished"].str.lower().isin(["true", "false"]), "True or False")
    rows["finished"] = rows["finished"].str.lower() == "true"

    own = [name for name in rows if name.startswith(SETTING)]
    others = [name for name in rows if name not in {*KEYS, *own, "settings"}]
    # A column with no number in it is the user's own remarks.
    metrics = [name for name in others if name in METRICS.values() or rows[name].str.match(r"-?\d").any()]
    for name in metrics:
        numbers = pd.to_numeric(rows[name], errors="coerce")
        require(rows[name], numbers.notna() | (rows[name] == ""), "a plain number, with a decimal point")
        rows[name] = rows[name].replace("", "nan").astype(float)
    if "settings" in rows:
        rows["settings"] = format_1_settings(rows)
    else:
        for name in ("env_id", "variant"):
            rows[name] = rows[name].str.removeprefix("'")
        names, cells = [name.removeprefix(SETTING) for name in own], list(map(tuple, rows[own].to_numpy()))
        texts = {row: settings_text(dict(zip(names, map(from_cell, row), strict=True))) for row in set(cells)}
        rows["settings"] = [texts[row] for row in cells]
    require(rows["global_step"], ~rows.duplicated([*KEYS, "settings"]), "on one line only for a run")
    columns = dict.fromkeys([*KEYS, "settings", *METRICS.values(), *metrics])
    return rows.reindex(columns=list(columns)).rename(columns=lambda name: name.removeprefix("'"))
