"""Draw every figure and table of docs/results.md again, from the CSV files beside them.

python experiments/redraw.py
"""

from pathlib import Path

import figure1
from plot import plot

FROM_STEP = {"F": 30_000}  # on Reacher, the untrained policy's return would flatten the curves

if __name__ == "__main__":
    results = Path(__file__).with_name("results")
    for curves in sorted(results.glob("*/curves.csv")):
        plot((curves,), out=curves.parent, from_step=FROM_STEP.get(curves.parent.name, 0))
    for measurements in sorted(results.glob("*/figure1.csv")):
        figure1.main(figure1.Options(out=measurements.parent, from_csv=measurements), [])
