"""The time of an init beside its contenders, and of a training step afterwards.

A shared machine's speed drifts by more than the differences that matter here. So the frozen passes and
the LoRA steps take turns with the init batch by batch, from inside its loader. On a CPU each has a process of
its own, so that none profits from memory that another has already faulted in.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from multiprocessing.connection import Connection
from statistics import median

from peft import get_peft_model

from benchmarks.contenders import frozen_passes, loraga_init, peft_init, train
from benchmarks.meters import clock, seconds
from benchmarks.workloads import Workload


def step_timer(name: str, workload: Workload) -> Callable[[int], float]:
    """Times a step on whichever batch is asked for."""
    batches, model = workload.batches(), workload.load()
    current = batches[:1]
    if name == "frozen":
        step = frozen_passes(model, current, workload)
    else:
        step = train(get_peft_model(model, workload.lora()), current)

    def timed(number: int) -> float:
        current[0] = batches[number]
        return seconds(step, workload.device)

    timed(0)  # warm-up
    return timed


def serve_steps(name: str, workload: Workload, pipe: Connection) -> None:
    timed = step_timer(name, workload)
    pipe.send("ready")
    for number in iter(pipe.recv, None):
        pipe.send(timed(number))


@contextmanager
def rival(name: str, workload: Workload) -> Iterator[Callable[[int], float]]:
    if workload.device != "cpu":
        yield step_timer(name, workload)
        return
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve_steps, args=(name, workload, theirs))
    process.start()
    theirs.close()

    def step(number: int) -> float:
        ours.send(number)
        return ours.recv()

    try:
        ours.recv()
        yield step
    finally:
        ours.send(None)
        process.join()


def one_round(workload: Workload, rivals: dict[str, Callable[[int], float]]) -> dict[str, float]:
    batches, times = workload.batches(), dict.fromkeys([*rivals, "loraga"], 0.0)

    def take_turns(number: int) -> None:
        for name, step in rivals.items():
            taken = step(number)
            times[name] += taken
            times["loraga"] -= taken

    # Wrapping the model counts toward the init, as it does for PEFT's.
    taken = seconds(loraga_init(workload.load(), batches, workload, take_turns), workload.device)
    times["loraga"] += taken
    return times


def time_inits(workload: Workload, rounds: int, against: list[str]) -> None:
    frozen_passes(workload.load(), workload.batches()[:1], workload)()  # warm-up
    with ExitStack() as stack:
        rivals = {name: stack.enter_context(rival(name, workload)) for name in against if name != "peft"}
        results = [one_round(workload, rivals) for _ in range(rounds)]
    rivals.clear()
    for times in results * ("peft" in against):
        times["peft"] = seconds(peft_init(workload.load(), workload.batches(), workload), workload.device)
    print(f"loraga  {median(times['loraga'] for times in results):7.2f} s")
    for name in against:
        ratios = [times["loraga"] / times[name] for times in results]
        print(
            f"{name:<8}{median(times[name] for times in results):7.2f} s; loraga takes {median(ratios):.3f}x "
            f"({min(ratios):.3f} to {max(ratios):.3f})",
            flush=True,
        )


def time_phases(workload: Workload) -> None:
    """Where an init's time goes: before its first batch, in each, and from the start of its last one."""
    model, batches = workload.load(), workload.batches()
    stamps = [clock(workload.device)]
    loraga_init(model, batches, workload, lambda _: stamps.append(clock(workload.device)))()
    stamps.append(clock(workload.device))
    print("Phases, in ms:", *(round(1000 * (end - start)) for start, end in pairwise(stamps)), flush=True)


def time_steps(workload: Workload, steps: int) -> None:
    batches = workload.batches()
    models = (
        get_peft_model(workload.load(), workload.lora()),
        loraga_init(workload.load(), batches[:1], workload)(),
    )
    current = batches[:1]
    plain, ours = train(models[0], current), train(models[1], current, our_optimizer=True)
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
