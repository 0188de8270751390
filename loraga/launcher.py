"""What a launcher such as torchrun tells each process, before there is a process group."""

import os


def launched_processes() -> int:
    """An empty or a negative WORLD_SIZE stands for a process that runs alone."""
    told = os.environ.get("WORLD_SIZE", "")
    return max(1, int(told)) if told.isdecimal() else 1


def launched_rank() -> int:
    return int(os.environ.get("RANK", 0)) if launched_processes() > 1 else 0
