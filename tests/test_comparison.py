"""Comparisons with a baseline: known answers, and how often the intervals cover."""

from pathlib import Path

import numpy as np
import pandas as pd
import plot
import pytest
from helpers import write_run
from toolkit.intervals import stratified_bootstrap, sum_of_means, terms


def compare(scores, **options):
    """`scores` maps (environment, variant) to each seed's last evaluation. The four before it are 0."""
    for (env_id, variant), seeds in scores.items():
        for seed, score in dict(seeds if isinstance(seeds, dict) else enumerate(seeds)).items():
            write_run(
                f"{env_id}{variant}{seed}", [0, 0, 0, 0, score], env_id=env_id, exp_name=variant, seed=seed
            )
    options = plot.Options((Path(),), baseline="td3", **options)
    return plot.outputs(plot.read(options), options)


def test_matching_seeds_are_paired():
    # The differences 1, 2 and 3 have a standard error of 1/√3, and t is 4.303. Six of nine pairs are wins.
    files = compare({("E", "td3"): [10, 20, 30], ("E", "mine"): [11, 22, 33]})
    assert "over steps 41 to 50" in files["comparison.md"]
    assert (
        "| mine | 3 | 22.0 ± 11.0 | +2.0 | -0.5 to +4.5 | 3 of 3 | 0.67 | not settled |"
        in files["comparison.md"]
    )
    (bar,) = files["comparison.png"].axes[0].collections
    assert bar.get_segments()[0][:, 0] == pytest.approx([2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5], abs=1e-3)


def test_other_seeds_are_not():
    # Equal variances of 1 give Welch's t four degrees of freedom: 2.776 × √(2/3) = 2.27.
    text = compare({("E", "td3"): [11, 12, 13], ("E", "mine"): {7: 1, 8: 2, 9: 3}})["comparison.md"]
    assert "| -10.0 | -12.3 to -7.7 | unpaired | 0.00 | **lower** |" in text


def test_a_small_difference_gets_its_digits():
    text = compare({("E", "td3"): [-4.001, -4.002, -4.003], ("E", "mine"): [-4.0, -4.001, -4.002]})[
        "comparison.md"
    ]
    assert "| +0.0010 |" in text


def test_a_baseline_near_zero_adds_no_digits():
    text = compare({("E", "td3"): [0.0001] * 3, ("E", "mine"): [10, 20, 30]})["comparison.md"]
    assert "| 20.0 ± 10.0 | +20.0 |" in text


def test_the_window_sets_the_score_and_a_short_run_is_listed():
    write_run("cut", [0, 0], planned=5, exp_name="mine", env_id="E", seed=5)
    text = compare({("E", "td3"): [10], ("E", "mine"): [40]}, window=(30, 50))["comparison.md"]
    assert "| +15.0 | one seed |" in text and "not settled" in text and "too soon: mine on E, seed 5" in text


def test_the_aggregate_weighs_each_environment_by_its_own_range():
    scores = {
        ("A", "td3"): [500] * 3,
        ("A", "mine"): [1000] * 3,
        ("B", "td3"): [1] * 3,
        ("B", "mine"): [0.9] * 3,
    }
    assert "| mine | A, B | +0.20 | +0.20 to +0.20 |" in compare(scores)["comparison.md"]  # (0.5 - 0.1) / 2


def test_a_baseline_that_is_missing_or_ambiguous_is_named():
    with pytest.raises(SystemExit, match="no runs of --baseline td3; there are mine"):
        compare({("E", "mine"): [1]})
    write_run("other", [1] * 5, env_id="E", gamma=0.5)
    with pytest.raises(SystemExit, match=r"could be: td3 \(gamma=0.5\); td3 \(gamma=0.99\)"):
        compare({("E", "td3"): [1]})


# Each has a mean of 0. The last is like Hopper's seeds, which either learn or stall.
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.exponential(size=size) - 1,
    "two modes": lambda rng, size: rng.choice([-1, 1], size) + rng.normal(0, 0.4, size),
}


def coverage(estimate, shape, seeds, paired, environments=1, trials=600):
    """The share of simulated studies whose interval holds the true difference, which is 1 everywhere."""
    rng, hits = np.random.default_rng(seeds), 0
    for _ in range(trials):
        samples = []
        for spread in range(1, environments + 1):
            luck, (own, others) = rng.normal(size=seeds) * paired, spread * SHAPES[shape](rng, (2, seeds))
            rival = pd.Series(1 + luck + 1.5 * own, np.arange(seeds) + (0 if paired else 100))
            samples += terms(rival, pd.Series(luck + others))
        result = estimate(samples)
        hits += abs(result.value - environments) <= result.margin
    return hits / trials


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_intervals_cover(shape, seeds, paired):
    assert 0.91 <= coverage(sum_of_means, shape, seeds, paired) <= 0.99
    aggregate = coverage(
        lambda samples: stratified_bootstrap(samples, 300), shape, seeds, paired, 3, trials=300
    )
    assert 0.91 <= aggregate <= 0.995
