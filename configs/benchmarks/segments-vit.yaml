# The task of segments-patches on another backbone. This model is kept out of all tuning.
setting:
  {task: segments-patches, model: google/vit-base-patch16-224, batch_size: 8, micro_batch: 8, steps: 32,
   tune_rows: 96, test_rows: 128, longest: 96}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.\d+\..*\.(query|key|value|dense|[qkvo]_proj|fc1|fc2)', modules_to_save: [classifier]}

arms:
  lora: {method: lora, lr: 3.2e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 2.2e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 16}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
