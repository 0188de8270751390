"""The time of an init beside its contenders, and of a training step afterwards. Rounds are interleaved."""

from statistics import median

from peft import get_peft_model

from benchmarks.contenders import CONTENDERS, loraga_init, train
from benchmarks.meters import seconds
from benchmarks.workloads import Workload


def time_inits(workload: Workload, rounds: int, against: list[str]) -> None:
    batches = workload.batches()
    CONTENDERS["lora"](workload.load(), batches[:1], workload)()  # warm-up
    times: dict[str, list[float]] = {name: [] for name in ("loraga", *against)}
    for number in range(rounds):
        for name in reversed(times) if number % 2 else times:
            times[name].append(seconds(CONTENDERS[name](workload.load(), batches, workload), workload.device))
    for name, taken in times.items():
        ratios = [ours / theirs for ours, theirs in zip(times["loraga"], taken, strict=True)]
        print(
            f"{name:<16}{median(taken):7.2f} s   loraga.init takes {median(ratios):.3f}x "
            f"({min(ratios):.3f} to {max(ratios):.3f})"
        )


def time_steps(workload: Workload, steps: int) -> None:
    batches = workload.batches()
    models = (
        get_peft_model(workload.load(), workload.lora()),
        loraga_init(workload.load(), batches[:1], workload)(),
    )
    current = batches[:1]
    plain, ours = (train(model, current) for model in models)
    ratios = []
    for step in range(steps + 1):
        current[0] = batches[step % len(batches)]
        order = (plain, ours) if step % 2 else (ours, plain)
        taken = {work: seconds(work, workload.device) for work in order}
        ratios.append(taken[ours] / taken[plain])
    print(f"A step afterwards takes {median(ratios[1:]):.3f}x plain LoRA's (median of {steps} pairs)")


if __name__ == "__main__":
    parser = Workload.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--against", nargs="+", choices=CONTENDERS, default=["frozen", "lora", "peft"])
    arguments = parser.parse_args()
    print(workload := Workload.of(arguments))
    if arguments.rounds:
        time_inits(workload, arguments.rounds, arguments.against)
    if arguments.steps:
        time_steps(workload, arguments.steps)
