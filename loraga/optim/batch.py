"""How many of the init's batches a step holds. A run may have other ranks than its init, or another batch."""

from dataclasses import replace

import torch.distributed as dist

from loraga.distributed.team import Team, processes
from loraga.model.subject import Subject
from loraga.model.topology import Topology


def batches_in_a_pass(subject: Subject, batch_size: int = 0) -> float:
    """Over all ranks. `batch_size` is one rank's, or 0 if it is not known."""
    if (terrain := subject.config.record.terrain) is None:
        return 1
    ranks = terrain.ranks if terrain.processes in (0, processes()) else _ranks_with_their_own_data(subject)
    return ranks * (batch_size / terrain.batch_size if batch_size and terrain.batch_size else 1)


def note_batch_size(subject: Subject, batch_size: int) -> None:
    """After an init on batches that did not come straight from a DataLoader."""
    record = subject.config.record
    record.terrain = replace(record.terrain, batch_size=batch_size)


def _ranks_with_their_own_data(subject: Subject) -> int:
    if processes() == 1:
        return 1
    return processes() // len(Topology(subject.runner, subject.targets, Team(dist.group.WORLD)).same_data)
