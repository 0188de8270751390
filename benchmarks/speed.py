"""The time of an init beside its contenders, and of a training step afterwards.

A shared machine's speed drifts by more than the differences that matter here. So the frozen passes and
the LoRA steps take turns with the init batch by batch, from inside its loader, each on its own clock.
"""

from collections.abc import Iterator
from statistics import median

from peft import get_peft_model

import loraga
from benchmarks.contenders import frozen_passes, loraga_init, peft_init, train
from benchmarks.meters import seconds
from benchmarks.workloads import Batch, Workload


def one_round(workload: Workload, batches: list[Batch], against: list[str]) -> dict[str, float]:
    current, device = batches[:1], workload.device
    times, steps = dict.fromkeys(against, 0.0), {}
    if "frozen" in against:
        steps["frozen"] = frozen_passes(workload.load(), current, workload)
    if "lora" in against:
        steps["lora"] = train(get_peft_model(workload.load(), workload.lora()), current)
    for step in steps.values():
        step()  # warm-up
    rivals = 0.0

    def take_turns() -> Iterator[Batch]:
        nonlocal rivals
        for batch in batches:
            current[0] = batch
            for name, step in steps.items():
                taken = seconds(step, device)
                times[name], rivals = times[name] + taken, rivals + taken
            yield batch

    model = workload.load()  # wrapping it counts toward the init, as it does for PEFT's
    options = {"lora_config": workload.lora(), "progress": False}
    times["loraga"] = (
        seconds(lambda: loraga.init(model, take_turns(), len(batches), **options), device) - rivals
    )
    if "peft" in against:
        times["peft"] = seconds(peft_init(workload.load(), batches, workload), device)
    return times


def time_inits(workload: Workload, rounds: int, against: list[str]) -> None:
    batches = workload.batches()
    results = [one_round(workload, batches, against) for _ in range(rounds)]
    print(f"loraga  {median(times['loraga'] for times in results):7.1f} s")
    for name in against:
        ratios = [times["loraga"] / times[name] for times in results]
        print(
            f"{name:<8}{median(times[name] for times in results):7.1f} s; loraga takes {median(ratios):.3f}x "
            f"({min(ratios):.3f} to {max(ratios):.3f})",
            flush=True,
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
    parser.add_argument(
        "--against", nargs="+", choices=["frozen", "lora", "peft"], default=["frozen", "lora", "peft"]
    )
    arguments = parser.parse_args()
    print(workload := Workload.of(arguments))
    if arguments.rounds:
        time_inits(workload, arguments.rounds, arguments.against)
    if arguments.steps:
        time_steps(workload, arguments.steps)
