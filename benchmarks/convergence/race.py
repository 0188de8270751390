"""The time of a study's `whitened-half`, with its init, over that of its tuned `lora`.

The records' seconds come from different machines. Here the two take turns, seed by seed, in one process.
"""

import argparse
from pathlib import Path
from statistics import mean

from benchmarks.convergence.records import Records, folder_of
from benchmarks.convergence.study import read_arms
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.training import Runner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=Path)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
arms = read_arms(arguments.config)
lora, ours = arms["lora"], arms["whitened-half"]
best = Records(folder_of(arguments.config)).search(lora)[0]["run"]
runner = Runner(TASKS[lora.setting.task](lora.setting, arguments.data, arguments.device))

ratios = []
for seed in ours.seeds:
    results = [runner(lora.run(best["lr"], best["betas"], seed)), runner(ours.run(None, None, seed))]
    seconds = [sum(result["seconds"].values()) for result in results]
    ratios.append(seconds[1] / seconds[0])
    losses = " against ".join(f"{result['test']['loss']:.3f}" for result in reversed(results))
    print(f"seed {seed}: {losses}, in {ratios[-1]:.2f} of the time", flush=True)
print(f"mean: {mean(ratios):.2f}")
