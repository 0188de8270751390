# Speech recognition with a new CTC head. No rule was fitted on it.
setting:
  {task: speech-head, model: facebook/wav2vec2-base-960h, batch_size: 16, micro_batch: 8, steps: 40,
   tune_rows: 96, test_rows: 160, longest: 28}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.layers\.\d+\..*(_proj|_dense)', modules_to_save: [lm_head]}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  one-rate: {method: loraga, options: {recipe: whitened, iters: 8, one_rate: true}, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 6.8e-4, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  lora: {method: lora, lr: 6.8e-4, seeds: [0, 1, 2]}
  lora-fast-head: {method: lora-fast-head, options: {ratio: 10, head_first: true}, lr: 6.8e-4, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 20}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
