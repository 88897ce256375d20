"""The tasks that the kernel benchmarks share, and the options that choose among them."""

import argparse
from pathlib import Path

import pandas as pd


def add_task_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tasks", nargs="+", help="names, in place of those of tasks.csv")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th task")


def chosen_tasks(options: argparse.Namespace, pattern: str = "") -> list[str]:
    """`pattern` is a regular expression that narrows tasks.csv, by a task's name or its network's."""
    table = pd.read_csv(Path(__file__).with_name("tasks.csv"))
    listed = table["task"][table["task"].str.match(pattern) | table["network"].str.match(pattern)]
    return (options.tasks or list(listed))[:: options.every]
