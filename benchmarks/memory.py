"""Peak memory above the loaded model, and with its weights. On a CPU each contender has its own process."""

from dataclasses import replace

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.meters import MIB, in_new_process, peak_above_now
from benchmarks.workloads import Workload


def measure(workload: Workload, contender: str, repeats: int = 1) -> tuple[float, float]:
    model, batches = workload.load(), workload.batches()
    with torch.no_grad():
        model(**batches[0])  # reads in the weights that are still only mapped
    weights = model.get_memory_footprint() / MIB
    above = peak_above_now(
        lambda: CONTENDERS[contender](model, batches * repeats, workload)(), workload.device
    )
    return above, above + weights


def compare(runs: list[tuple[str, Workload, int]]) -> None:
    """A run is a contender, its workload, and how often the batches repeat. The ratios are to the first."""
    peaks = []
    for contender, each, repeats in runs:
        run = each, contender, repeats
        peaks.append(in_new_process(measure, *run) if each.device == "cpu" else measure(*run))
        label = contender.replace("loraga", each.recipe)
        above, whole = (f"{a:7.0f} MiB {a / b:6.2f}x" for a, b in zip(peaks[-1], peaks[0], strict=True))
        print(f"{label:<16}{each.iters * repeats:4} batches {above}   with the weights {whole}", flush=True)


if __name__ == "__main__":
    parser = Workload.parser(__doc__)
    parser.add_argument("--peft", action="store_true", help="also PEFT's LoRA-GA")
    parser.add_argument(
        "--tenfold", action="store_true", help="also loraga.init on the batches ten times over"
    )
    parser.add_argument("--both", action="store_true", help="also the whitened recipe")
    parser.add_argument(
        "--steps", action="store_true", help="also a short whitened init, then training steps"
    )
    arguments = parser.parse_args()
    print(workload := Workload.of(arguments))
    whitened = replace(workload, recipe="whitened")
    runs = [("lora", workload, 1), ("loraga", workload, 1)]
    runs += [("loraga", workload, 10)] * arguments.tenfold + [("peft", workload, 1)] * arguments.peft
    runs += [("loraga", whitened, 1)] * arguments.both + [("loraga steps", whitened, 1)] * arguments.steps
    compare(runs)
