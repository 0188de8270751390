"""How close the streaming estimator comes to the exact SVD of autograd's gradient, on every layer."""

from statistics import mean

import torch
from torch import Tensor

from benchmarks.contenders import loraga_init
from benchmarks.workloads import PROJECTIONS, Workload


def captured(gradient: Tensor, a: Tensor, b: Tensor) -> float:
    """1 - |G - G·P_A - P_B·G|² / |G|², from orthonormal [d_in, r] and [d_out, r]."""
    rest = gradient - gradient @ a @ a.T - b @ (b.T @ gradient)
    return float(1 - rest.square().sum() / gradient.square().sum())


def overlap(ours: Tensor, exact: Tensor) -> float:
    """The mean squared cosine of the principal angles between two orthonormal bases."""
    return float((ours.T @ exact).square().sum() / ours.shape[1])


def exact_directions(gradient: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    if min(gradient.shape) <= 2048:
        u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
        return vh[:rank].T, u[:, rank : 2 * rank]
    # The same vectors from the smaller Gram matrix, which at this size saves minutes a layer.
    flat = gradient if gradient.shape[0] <= gradient.shape[1] else gradient.T
    short = torch.linalg.eigh(flat @ flat.T).eigenvectors.flip(1)[:, : 2 * rank]
    long = torch.nn.functional.normalize(flat.T @ short, dim=0)
    u, v = (short, long) if flat is gradient else (long, short)
    return v[:, :rank], u[:, rank:]


def compare(workload: Workload, counts: list[int]) -> None:
    batches, oracle = workload.batches(), workload.load()
    layers = {name: m for name, m in oracle.named_modules() if name.rpartition(".")[2] in PROJECTIONS}
    for layer in layers.values():
        layer.weight.requires_grad = True
    for count, batch in enumerate(batches, start=1):
        # The model's loss is a mean over the batch's supervised tokens, and every token counts alike.
        (oracle(**batch).loss * (batch["labels"][:, 1:] != -100).sum()).backward()
        if count not in counts:
            continue
        model = loraga_init(workload.load(), batches[:count], workload)().get_base_model()
        ratios, overlaps_a, overlaps_b = [], [], []
        for name, layer in layers.items():
            state, gradient = model.get_submodule(name).state_dict(), layer.weight.grad.float()
            factors = state["lora_A.default.weight"].T, state["lora_B.default.weight"]
            a, b = (torch.linalg.qr(f[:, : workload.rank].to(gradient)).Q for f in factors)
            exact_a, exact_b = exact_directions(gradient, workload.rank)
            ratios.append(captured(gradient, a, b) / captured(gradient, exact_a, exact_b))
            overlaps_a.append(overlap(a, exact_a))
            overlaps_b.append(overlap(b, exact_b))
        print(
            f"{count:3} batches, {len(layers)} layers: "
            f"capture mean {mean(ratios):.4f}, worst {min(ratios):.4f}; "
            f"overlap A0 {mean(overlaps_a):.4f}, B0 {mean(overlaps_b):.4f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = Workload.parser(__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 8, 12, 32])
    arguments = parser.parse_args()
    arguments.iters = max(arguments.counts)
    print(workload := Workload.of(arguments))
    compare(workload, arguments.counts)
