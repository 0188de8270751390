"""What the fork server of `tests.ranks` does once, so that no rank has to."""

import torch
import torch._dynamo
import trl

from tests import tiny

torch.set_num_threads(1)
TRAINERS = trl.SFTTrainer, trl.DPOTrainer
tiny.initialised()
