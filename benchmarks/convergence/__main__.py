"""Run a study's missing runs. Several processes may share a study, each with arms of its own."""

import argparse
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from benchmarks.convergence.records import Record, Records, folder_of
from benchmarks.convergence.study import Run, read_arms
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.training import Runner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=Path)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--arms", nargs="+")
parser.add_argument("--tune-only", action="store_true")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
arms = read_arms(arguments.config)


@lru_cache(maxsize=1)
def runner(model: str) -> Runner:
    setting = replace(next(iter(arms.values())).setting, model=model)
    return Runner(TASKS[setting.task](setting, arguments.data, arguments.device))


def announced(run: Run) -> Record:
    result = runner(run.setting.model)(run)
    print(
        arguments.config.stem,
        run.method,
        run.options,
        run.setting.steps,
        run.betas,
        run.seed,
        result,
        flush=True,
    )
    return result


records = Records(folder_of(arguments.config), announced)
for name in arguments.arms or arms:
    (records.search if arguments.tune_only else records.seeds)(arms[name])
