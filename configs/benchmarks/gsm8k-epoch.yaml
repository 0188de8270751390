# An epoch of the problems that fit, in bf16. It needs a GPU: pass --device cuda.
setting:
  {task: gsm8k, model: HuggingFaceTB/SmolLM2-135M, batch_size: 16, micro_batch: 16, steps: 394,
   tune_rows: 256, test_rows: 1024, longest: 224, dtype: bfloat16}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  lora: {method: lora, lr: 3.2e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 3.2e-3, betas: [[0.8, 0.975]], seeds: [0, 1, 2]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  whitened-half: {<<: *ours, setting: {steps: 197}}
