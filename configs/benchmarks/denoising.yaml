# A diffusion model, with LoRA on attention and on the convolutions.
setting:
  {task: denoising, model: google/ddpm-cifar10-32, batch_size: 8, micro_batch: 8, steps: 40,
   tune_rows: 128, test_rows: 192, longest: 16}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: [to_q, to_k, to_v, to_out.0, conv1, conv2]}

arms:
  whitened: {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  lora: {method: lora, lr: 1e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
