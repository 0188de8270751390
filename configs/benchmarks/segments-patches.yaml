# Segmentation, with a 1 x 1 convolution for a head.
setting:
  {task: segments-patches, model: facebook/dinov2-small, batch_size: 8, micro_batch: 8, steps: 48,
   tune_rows: 96, test_rows: 128, longest: 84}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.(query|key|value|dense|[qkvo]_proj|fc1|fc2)', modules_to_save: [classifier]}

arms:
  lora: {method: lora, lr: 1e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  lora-fast-head: {method: lora-fast-head, options: {ratio: 10, head_first: true}, lr: 6.8e-4, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  one-rate: {method: loraga, options: {recipe: whitened, iters: 8, one_rate: true}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 24}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
