# Pictures on a convolutional network whose BatchNorm trains.
setting:
  {task: digits-batchnorm, model: microsoft/resnet-18, batch_size: 16, micro_batch: 16, steps: 40,
   tune_rows: 256, test_rows: 512, longest: 64}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.layer\.\d\.convolution', modules_to_save: [classifier]}

arms:
  lora: {method: lora, lr: 4.6e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 4.6e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 20}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
