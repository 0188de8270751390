"""What an accelerator would feel of one batch, counted on the meta device at real models' full shapes."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from peft import get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.workloads import Workload, llama_7b
from loraga.distributed.team import Team
from loraga.model.subject import open_subject
from loraga.model.topology import Topology
from loraga.settings import Settings
from loraga.statistics.sliced_loss import sliced_loss
from loraga.statistics.sums import Sums
from loraga.statistics.taps import Taps

QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
MODELS = {
    "Llama-2-7B": llama_7b(32, 32000),
    "Qwen2.5-0.5B": Qwen2Config(**QWEN, num_hidden_layers=24, vocab_size=151936, tie_word_embeddings=True),
}
ROWS, TOKENS = 4, 1024
BATCHES = {"lora-ga": 64, "whitened": 8}  # of a usual init, in which all but the first are alike
_FACTORISATIONS = ("cholesky", "linalg_qr", "svd", "eigh")
_WAITS = ("_local_scalar_dense", "nonzero", "_linalg_check_errors")


class Counting(TorchDispatchMode):
    """A view launches nothing, but the host still pays for the call, so it is counted."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.counts["calls"] += 1
        self.counts["factorisations"] += any(name in func.__name__ for name in _FACTORISATIONS)
        self.counts["solves"] += "solve_triangular" in func.__name__
        self.counts["waits"] += any(name in func.__name__ for name in _WAITS)
        if not func.is_view:
            self.counts["bytes"] += sum(t.nbytes for t in tree_leaves((args, result)) if torch.is_tensor(t))
        return result


def counted(work: Callable[[], Any]) -> Counter[str]:
    with Counting() as mode:
        work()
    return mode.counts


def count_all(config: Any) -> dict[str, Mapping[str, float]]:
    with torch.device("meta"):
        model = get_peft_model(
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), Workload().lora()
        )
        ids, mask = torch.zeros(ROWS, TOKENS, dtype=torch.long), torch.zeros(ROWS, 1, TOKENS, TOKENS)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=True)

    def one_pass() -> None:
        model(input_ids=ids, labels=ids, attention_mask=mask.bfloat16(), use_cache=False).loss.backward()

    def step() -> None:
        one_pass()
        optimizer.step()
        optimizer.zero_grad()

    step()
    counts: dict[str, Mapping[str, float]] = {"LoRA step": counted(step)}
    subject = open_subject(model, None, None)
    for recipe, iters in BATCHES.items():
        sums = Sums(subject.targets, Settings(recipe=recipe), Topology(model, subject.targets, Team()), iters)
        taps = Taps(subject, lambda target, x, dy, sums=sums: sums.add(target, x, dy, 1))
        with taps.attached(), sliced_loss(model):
            taps.freeze()
            batches = [counted(lambda sums=sums: (one_pass(), sums.settle())) for _ in range(2)]
        batches += batches[-1:] * (iters - len(batches))
        mean = {key: sum(batch[key] for batch in batches) / iters for key in batches[0]}
        counts |= {
            f"{recipe}, the mean of {iters} batches": mean,
            f"{recipe}, the first batch": batches[0],
            f"{recipe}, the last batch": batches[-1],
        }
    return counts


if __name__ == "__main__":
    print("| Model | Work | Operator calls | Factorisations | Triangular solves | Waits | Bytes moved |")
    for name, config in MODELS.items():
        counts = count_all(config)
        for label, found in counts.items():
            calls, moved = (found[key] / counts["LoRA step"][key] for key in ("calls", "bytes"))
            totals = (f"{found[key]:.0f}" for key in ("factorisations", "solves", "waits"))
            cells = f"{found['calls']:.0f} ({calls:.2f}×)", *totals, f"{moved:.2f}×"
            print("|", " | ".join([name, label, *cells]), "|", flush=True)
