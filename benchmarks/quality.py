"""How close the streaming estimator comes to the exact SVD of autograd's gradient, on every layer."""

from functools import partial
from itertools import product
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import loraga_init
from benchmarks.workloads import PROJECTIONS, Workload
from loraga.maths.estimators import Streaming
from loraga.statistics.sums import MANY_BATCHES

Directions = tuple[Tensor, Tensor]  # orthonormal: A0's rows and B0's columns


def captured(gradient: Tensor, a: Tensor, b: Tensor) -> float:
    """1 - |G - G·P_A - P_B·G|² / |G|², from orthonormal [d_in, r] and [d_out, r]."""
    rest = gradient - gradient @ a @ a.T - b @ (b.T @ gradient)
    return float(1 - rest.square().sum() / gradient.square().sum())


def overlap(ours: Tensor, exact: Tensor) -> float:
    """The mean squared cosine of the principal angles between two orthonormal bases."""
    return float((ours.T @ exact).square().sum() / ours.shape[1])


def exact_directions(gradient: Tensor, rank: int) -> Directions:
    if min(gradient.shape) <= 2048:
        u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
        return vh[:rank].T, u[:, rank : 2 * rank]
    # The same vectors from the smaller Gram matrix, which at this size saves minutes a layer.
    flat = gradient if gradient.shape[0] <= gradient.shape[1] else gradient.T
    short = torch.linalg.eigh(flat @ flat.T).eigenvectors.flip(1)[:, : 2 * rank]
    long = torch.nn.functional.normalize(flat.T @ short, dim=0)
    u, v = (short, long) if flat is gradient else (long, short)
    return v[:, :rank], u[:, rank:]


def figures(model: Any, gradients: dict[str, Tensor], exact: dict[str, Directions], rank: int) -> str:
    ratios, overlaps_a, overlaps_b = [], [], []
    for name, gradient in gradients.items():
        state, (exact_a, exact_b) = model.get_submodule(name).state_dict(), exact[name]
        factors = state["lora_A.default.weight"].T, state["lora_B.default.weight"]
        a, b = (torch.linalg.qr(factor[:, :rank].to(gradient)).Q for factor in factors)
        ratios.append(captured(gradient, a, b) / captured(gradient, exact_a, exact_b))
        overlaps_a.append(overlap(a, exact_a))
        overlaps_b.append(overlap(b, exact_b))
    return (
        f"capture mean {mean(ratios):.4f}, worst {min(ratios):.4f}; "
        f"overlap A0 {mean(overlaps_a):.4f}, B0 {mean(overlaps_b):.4f}"
    )


def compare(workload: Workload, counts: list[int], spares: list[int], earlies: list[int]) -> None:
    batches, oracle = workload.batches(), workload.load()
    layers = {name: m for name, m in oracle.named_modules() if name.rpartition(".")[2] in PROJECTIONS}
    for layer in layers.values():
        layer.weight.requires_grad = True
    for count, batch in enumerate(batches, start=1):
        # The model's loss is a mean over the batch's supervised tokens, and every token counts alike.
        (oracle(**batch).loss * (batch["labels"][:, 1:] != -100).sum()).backward()
        if count not in counts:
            continue
        gradients = {name: layer.weight.grad.float() for name, layer in layers.items()}
        exact = {name: exact_directions(gradient, workload.rank) for name, gradient in gradients.items()}
        for spare, early in product(spares, earlies):
            Streaming.spare_columns, Streaming.terms_iterated_twice = spare, early
            model = loraga_init(workload.load(), batches[:count], workload)().get_base_model()
            found = figures(model, gradients, exact, workload.rank)
            state = f"{spare} spare, {early if count < MANY_BATCHES else 0} early"
            print(f"{count:3} batches, {len(layers)} layers, {state}: {found}", flush=True)


if __name__ == "__main__":
    parser = Workload.parser(__doc__)
    numbers = partial(parser.add_argument, type=int, nargs="+")
    numbers("--counts", default=[1, 2, 8, 12, 32])
    numbers("--spare", default=[Streaming.spare_columns], help="the state's columns beyond 2r")
    numbers("--early", default=[Streaming.terms_iterated_twice], help="iterated twice, in a count under 64")
    arguments = parser.parse_args()
    arguments.iters = max(arguments.counts)
    print(workload := Workload.of(arguments))
    compare(workload, arguments.counts, arguments.spare, arguments.early)
