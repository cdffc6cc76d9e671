"""Python runs this first in each process that has this folder on its PYTHONPATH."""

import warm_start

warm_start.stand_in()
