"""Studies' records as Markdown tables. An arm whose runs are not all there says so."""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmarks.convergence.records import Missing, Record, Records, folder_of, tuning_loss
from benchmarks.convergence.study import Arm, read_arms

HEADER = ["Arm", "Rate", "Betas", "Test loss, by seed", "Mean", "Held-out loss, by rate"]


def finished(arm: Arm, records: Records) -> list[Record]:
    """The runs at the arm's best settings, up to the first seed that has no record."""
    runs: list[Record] = []
    try:
        for count in range(1, len(arm.seeds) + 1):
            runs = records.seeds(replace(arm, seeds=arm.seeds[:count]))
    except Missing as missing:
        print(f"{arm.name} is not finished: there is no {missing}")
    return runs


def row(arm: Arm, runs: list[Record], records: Records) -> list[str]:
    betas, losses = runs[0]["run"]["betas"], [run["test"]["loss"] for run in runs]
    search = sorted((r["rate"], tuning_loss(r)) for r in records.search(arm) if r["run"]["betas"] == betas)
    accuracy = (
        f" ({mean(run['test']['accuracy'] for run in runs):.1f}%)" if "accuracy" in runs[0]["test"] else ""
    )
    return [
        arm.name,
        f"{runs[0]['rate']:.2g}",
        "{}, {}".format(*betas) if betas else "",
        ", ".join(f"{loss:.3f}" for loss in losses),
        f"{mean(losses):.3f}{accuracy}",
        "; ".join(f"{rate:.2g}: {loss:.3f}" for rate, loss in search),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="+")
    for config in parser.parse_args().configs:
        print(f"\n{config.stem}\n")
        arms, records = read_arms(config), Records(folder_of(config))
        runs = {name: finished(arm, records) for name, arm in arms.items()}
        rows = [row(arms[name], found, records) for name, found in runs.items() if found]
        for cells in (HEADER, ["---"] * len(HEADER), *rows):
            print(f"| {' | '.join(cells)} |")
