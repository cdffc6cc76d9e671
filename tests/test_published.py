"""The tables that put our returns beside Tianshou's, whose Hopper has 3298 ± 460 after 975,000 updates."""

import pandas as pd
from toolkit.published import headline_table, published_table


def hopper(variant, *returns, step=1_000_000):
    run = {"env_id": "Hopper-v4", "variant": variant, "total_timesteps": 1_000_000, "global_step": step}
    return pd.DataFrame(run | {"episodic_return": returns})


def rows(table):
    return table.splitlines()[2:]


def test_the_headline_has_the_last_evaluation_of_each_algorithm():
    runs = [hopper("td3", 3000, 3100, 3200), hopper("td3", 5, step=300_000), hopper("expd3", 2000)]
    assert rows(headline_table(pd.concat(runs))) == [
        "| Hopper-v4 | 3100 ± 100 (3) | 2000 (1) | 3298 ± 460 (10) |"
    ]


def test_two_studies_of_one_environment_are_not_pooled():
    studies = {"a": pd.concat([hopper("td3", 2838), hopper("expd3", 0)]), "b": hopper("td3", 4218)}
    assert rows(published_table(studies)) == [
        "| Hopper-v4 | a | 975,000 | 1 | 2838 | 3298 ± 460 | -1.0 |",
        "| Hopper-v4 | b | 975,000 | 1 | 4218 | 3298 ± 460 | +2.0 |",
    ]
