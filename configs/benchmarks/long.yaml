# The long run, in the quick setting.
setting:
  {task: nl2bash, model: HuggingFaceTB/SmolLM2-135M, batch_size: 8, micro_batch: 8, steps: 256,
   tune_rows: 160, test_rows: 160, longest: 28, last_blocks: 4}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 3.2e-3}
  lora-betas: {method: lora, lr: 3.2e-3, betas: [[0.8, 0.975]]}
  whitened: {method: loraga, options: &ours {recipe: whitened, iters: 16}}
  rate-doubled: {method: loraga, options: {<<: *ours, rate_times: 2}}
  rate-halved: {method: loraga, options: {<<: *ours, rate_times: 0.5}}
  lora-ga: {method: loraga, options: {iters: 16}}
  lora-ga-doubled: {method: loraga, options: {iters: 16, rate_times: 2}}
  lora-ga-halved: {method: loraga, options: {iters: 16, rate_times: 0.5}}
  lora-ga-quadrupled: {method: loraga, options: {iters: 16, rate_times: 4}}
