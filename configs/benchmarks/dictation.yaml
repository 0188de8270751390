# Speech recognition by an encoder and a decoder.
setting:
  {task: dictation, model: openai/whisper-tiny, batch_size: 16, micro_batch: 16, steps: 24,
   tune_rows: 128, test_rows: 256, longest: 100}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 12}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  lora: {method: lora, lr: 2.2e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 2.2e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
