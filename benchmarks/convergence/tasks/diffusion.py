"""A pretrained diffusion model learns to draw something else."""

from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor

from benchmarks.convergence.tasks.pictures import Digits, enlarged
from benchmarks.convergence.tasks.task import Task
from benchmarks.workloads import Batch


class Denoising(Digits):
    """Each digit has its own noise and timestep, which are the same in every run."""

    score = Task.score

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return torch.nn.functional.mse_loss(model(batch["sample"], batch["timestep"]).sample, batch["noise"])

    def _batch(self, rows: Tensor) -> Batch:
        pictures = (2 * enlarged(rows, self.setting.longest) - 1).repeat(1, 3, 1, 1)
        scheduler, noise, timesteps = DDPMScheduler(), [], []
        for row in rows.tolist():
            generator = torch.Generator().manual_seed(hash(tuple(row)) % 2**32)
            noise.append(torch.randn(pictures.shape[1:], generator=generator))
            timesteps.append(torch.randint(len(scheduler), (), generator=generator))
        batch = {"noise": torch.stack(noise), "timestep": torch.stack(timesteps)}
        sample = scheduler.add_noise(pictures, batch["noise"], batch["timestep"])
        return batch | {"sample": sample, "matches": torch.arange(len(rows))}

    def _pretrained(self, **options: Any) -> Any:
        return UNet2DModel.from_pretrained(self.setting.model, **options).to(self.device)
