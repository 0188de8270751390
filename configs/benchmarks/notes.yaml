# A task with one right answer, in a short run.
setting:
  {task: notes, model: HuggingFaceTB/SmolLM2-135M, batch_size: 8, micro_batch: 8, steps: 16,
   tune_rows: 32, test_rows: 48, longest: 48}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 2.2e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 2.2e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened: {method: loraga, options: {recipe: whitened, iters: 4}, seeds: [0, 1, 2]}
