"""What weight decay alone does to a fresh adapter. It shrinks A and B, but not the offset."""

import math

import torch

from benchmarks.contenders import loraga_init
from benchmarks.workloads import Workload

if __name__ == "__main__":
    print(workload := Workload.of(Workload.parser(__doc__).parse_args()))
    *batches, held_out = workload.batches()
    model = loraga_init(workload.load(), batches, workload)()
    starts = {
        parameter: parameter.detach().clone() for parameter in model.parameters() if parameter.requires_grad
    }
    with torch.no_grad():
        for total in (0, 1e-4, 1e-3, 1e-2, 1e-1):
            for parameter, start in starts.items():
                parameter.copy_(start * math.exp(-total))
            print(f"rate x decay x steps = {total:g}: held-out loss {model(**held_out).loss:.3f}")
