# Side results, in the quick setting.
setting:
  {task: nl2bash, model: HuggingFaceTB/SmolLM2-135M, batch_size: 16, micro_batch: 8, steps: 32,
   tune_rows: 160, test_rows: 160, longest: 32, last_blocks: 6}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  lora: {method: lora, lr: 4.6e-3}
  lora-betas: {method: lora, lr: 4.6e-3, betas: [[0.6, 0.95], [0.3, 0.95], [0.8, 0.99]]}
  lora-late: {method: lora, options: {late_decay: true}, lr: 3.2e-3, betas: [[0.6, 0.95]]}
  lora-nadam: {method: lora-nadam, lr: 4.6e-3, betas: [[0.6, 0.95]]}
  lora-plus: {method: lora-plus, options: {ratio: 16}, lr: 1.0e-3}
  eva: {method: eva, lr: 3.2e-3}
  muon: {method: muon, lr: 1.5e-2, betas: [[0.8, 0]]}
  whitened: {method: loraga, options: &ours {recipe: whitened, iters: 8}}
  alpha-is-rank: {method: loraga, options: *ours, lora: {lora_alpha: 8, use_rslora: false}}
  # What each part is worth, each at its best rate.
  init-alone: {method: init-alone, options: *ours, lr: 3.2e-3, betas: [[0.6, 0.95]]}
  step-alone: {method: step-alone, options: *ours, lr: 6.8e-3}
  lora-ga: {method: loraga, options: {iters: 8}}
  lora-ga-doubled: {method: loraga, options: {iters: 8, rate_times: 2}}
  lora-ga-halved: {method: loraga, options: {iters: 8, rate_times: 0.5}}
  lora-ga-quadrupled: {method: loraga, options: {iters: 8, rate_times: 4}}
