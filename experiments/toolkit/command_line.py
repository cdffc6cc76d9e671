"""Command lines of the form `tool --its-own-flags -- --flags-for-each-run`."""

import sys

import tyro


def parse_with_run_flags[Options](options: type[Options]) -> tuple[Options, list[str]]:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    return tyro.cli(options, args=words[:split]), words[split + 1 :]
