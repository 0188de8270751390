"""T5's logits for a padded batch, with next to no work spent on the padding.

Rows are laid end to end in a few lanes, and masks keep them apart. T5's positions are relative, so a row
gets the same result wherever it lies.
"""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads import Batch

ROWS_IN_A_LANE = 4  # more would even out the lanes further, but attention's cost grows with their length
NO_ROW = -1


def packed_logits(model: Any, batch: Batch) -> Tensor:
    real = batch["attention_mask"].bool()
    lanes = _even_lanes(real.sum(1).tolist())
    shifted = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    sources, source_rows = _laid_out(
        [ids[keep] for ids, keep in zip(batch["input_ids"], real, strict=True)], lanes
    )
    targets, target_rows = _laid_out(list(shifted), lanes)

    def mask(allowed: Tensor) -> Tensor:
        return rearrange(~allowed, "lane q k -> lane 1 q k").to(model.dtype) * torch.finfo(model.dtype).min

    logits = model(
        encoder_outputs=model.get_encoder()(sources, attention_mask=mask(_same(source_rows, source_rows))),
        attention_mask=mask(_same(target_rows, source_rows)),
        decoder_input_ids=targets,
        decoder_attention_mask=mask(_same(target_rows, target_rows).tril()),
        use_cache=False,
    ).logits
    used = target_rows != NO_ROW
    return logits[used][target_rows[used].argsort(stable=True)].unflatten(0, shifted.shape)


def _even_lanes(lengths: list[int]) -> list[list[int]]:
    """Longest row first, each into the lane that is shortest so far."""
    lanes: list[list[int]] = [[] for _ in range(math.ceil(len(lengths) / ROWS_IN_A_LANE))]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        min(lanes, key=lambda lane: sum(lengths[other] for other in lane)).append(row)
    return lanes


def _laid_out(rows: list[Tensor], lanes: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Each lane's tokens, and the row that each token belongs to."""
    tokens = [torch.cat([rows[row] for row in lane]) for lane in lanes]
    owners = [torch.cat([torch.full_like(rows[row], row) for row in lane]) for lane in lanes]
    return pad_sequence(tokens, batch_first=True), pad_sequence(owners, True, NO_ROW)


def _same(queries: Tensor, keys: Tensor) -> Tensor:
    return rearrange(queries, "lane q -> lane q 1") == rearrange(keys, "lane k -> lane 1 k")
