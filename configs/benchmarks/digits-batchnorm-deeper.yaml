# Pictures on a deeper network whose BatchNorm trains. Its weights are large, so its rate is at the ceiling.
setting:
  {task: digits-batchnorm, model: microsoft/resnet-50, batch_size: 16, micro_batch: 16, steps: 40,
   tune_rows: 256, test_rows: 512, longest: 64}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.layer\.\d\.convolution', modules_to_save: [classifier]}

arms:
  lora: {method: lora, lr: 6.8e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 6.8e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 20}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
