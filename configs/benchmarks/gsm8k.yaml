# Maths, at batch 16. Only short problems are used, so that a run takes minutes on one CPU core.
setting:
  {task: gsm8k, model: HuggingFaceTB/SmolLM2-135M, batch_size: 16, micro_batch: 8, steps: 16,
   tune_rows: 40, test_rows: 64, longest: 88}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 4.6e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 2.2e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 4}, seeds: [0, 1, 2]}
  one-rate: {method: loraga, options: {recipe: whitened, iters: 4, one_rate: true}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 8}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 0.5}}
