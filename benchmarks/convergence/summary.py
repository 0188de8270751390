"""A study's records as Markdown tables and a plot. An arm whose runs are not all there says so."""

import argparse
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean

from benchmarks.convergence.records import Missing, Record, Records, folder_of
from benchmarks.convergence.study import Arm, read_arms

BASELINE = "lora"  # the arm that the others race against


def reaches(curve: list[Record], loss: float) -> tuple[float, float] | None:
    """The step and the seconds at which a curve first falls to `loss`, between scores in a straight line."""
    curve = [point for point in curve if point["loss"] is not None]
    if curve and curve[0]["loss"] <= loss:
        return curve[0]["step"], curve[0]["seconds"]
    for before, after in pairwise(curve):
        if after["loss"] <= loss:
            share = (before["loss"] - loss) / (before["loss"] - after["loss"])
            step, seconds = (before[key] + share * (after[key] - before[key]) for key in ("step", "seconds"))
            return step, seconds
    return None


def race(record: Record, baseline: Record) -> tuple[str, str]:
    """The steps, and the time with the init's, to the baseline's final loss, as shares of the baseline's."""
    goal = baseline["curve"][-1]
    if (reached := reaches(record["curve"], goal["loss"])) is None:
        return "never", "never"
    time = (record["init_seconds"] + reached[1]) / (baseline["init_seconds"] + goal["seconds"])
    return f"{reached[0] / goal['step']:.2f}", f"{time:.2f}"


def grid_table(arms: list[Arm], records: Records) -> list[list[str]]:
    rows = [["Arm", "Tuning error by rate"]]
    for arm in filter(lambda arm: arm.search, arms):
        try:
            rows.append([arm.name, "; ".join(f"{lr:g}: {e:.4f}" for lr, e in records.grid(arm).items())])
        except Missing:
            rows.append([arm.name, "not finished"])
    return rows


def finished_tests(arms: list[Arm], records: Records) -> dict[str, list[Record]]:
    """Each arm's runs, up to the first seed that has no record."""
    finished: dict[str, list[Record]] = {}
    for arm in filter(lambda arm: arm.seeds, arms):
        try:
            for count in range(1, len(arm.seeds) + 1):
                finished[arm.name] = records.tests(replace(arm, seeds=arm.seeds[:count]))
        except Missing as missing:
            print(f"{arm.name} is not finished: there is no {missing}")
    return finished


def score_table(tests: dict[str, list[Record]]) -> list[list[str]]:
    baselines = {record["run"]["seed"]: record for record in tests.get(BASELINE, [])}
    rows = [
        [
            "Arm",
            "Rate",
            "Final score, by seed",
            "Steps to LoRA's loss",
            "Time to it",
            "Init, s",
            "Training, s",
        ]
    ]
    for name, runs in tests.items():
        ends = [record["curve"][-1] for record in runs]
        scores = [f"{end['accuracy']:.2f}" if "accuracy" in end else f"{end['loss']:.4f}" for end in ends]
        races = [race(r, baselines[r["run"]["seed"]]) for r in runs if r["run"]["seed"] in baselines]
        rows.append(
            [
                name,
                f"{runs[0]['run']['lr']:g}",
                ", ".join(scores),
                ", ".join(steps for steps, _ in races),
                ", ".join(time for _, time in races),
                f"{mean(record['init_seconds'] for record in runs):.0f}",
                f"{mean(end['seconds'] for end in ends):.0f}",
            ]
        )
    return rows


def markdown(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body, ""])


def plot(arms: list[Arm], records: Records, tests: dict[str, list[Record]], path: Path) -> None:
    from matplotlib import pyplot

    figure, (tuning, testing) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for number, arm in enumerate(arm for arm in arms if arm.name in tests):
        style = {"color": f"C{number}", "marker": "o", "markersize": 3}
        if arm.search:
            grid = records.grid(arm)
            tuning.plot(list(grid), list(grid.values()), label=arm.name, **style)
        for record in tests[arm.name]:
            if len(curve := record["curve"]) > 1:
                testing.plot([p["step"] for p in curve], [p["loss"] for p in curve], lw=1, **style)
    tuning.set(xscale="log", xlabel="learning rate", ylabel="final tuning error", title="The search")
    testing.set(xlabel="step", ylabel="test loss", title="At the best rate, a line for each seed")
    tuning.legend(fontsize="small")
    figure.savefig(path, dpi=100)
    pyplot.close(figure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    arms, records = list(read_arms(arguments.config).values()), Records(folder_of(arguments.config))
    tests = finished_tests(arms, records)
    print(markdown(grid_table(arms, records)), markdown(score_table(tests)), sep="\n")
    if arguments.plot:
        plot(arms, records, tests, arguments.plot)
