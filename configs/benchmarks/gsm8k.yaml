# SmolLM2-135M on GSM8K, by held-out loss on the answers. The runs are short enough for two CPU cores.
recipe:
  task: gsm8k
  model: HuggingFaceTB/SmolLM2-135M
  steps: 48
  batch_size: 2
  micro_batch: 1
  warmup: 0.1
  tune_rows: 32
  test_rows: 48
  score_every: 12
lora:
  r: 8
  lora_alpha: 16
  use_rslora: true
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

# Each arm's rate is searched for from `lr`, on seed 0. `iters` counts single problems.
arms:
  lora: {method: lora, lr: 8e-4, seeds: [1, 2, 3]}
  loraga: {method: loraga, init: {iters: 16}, lr: 2e-4, seeds: [1, 2, 3]}
  pissa: {method: pissa, lr: 2e-4, seeds: [1]}
  peft-lora-ga: {method: peft-lora-ga, init: {iters: 16}, lr: 4e-4, seeds: [1]}
  full: {method: full, lr: 2e-4, seeds: [1]}
  # Trials of other starts, which loraga does not ship.
  lora-one: {method: lora-one, init: {iters: 16, gamma: 128}, lr: 8e-4, seeds: [1, 2, 3]}
  mirrored: {method: mirrored, init: {iters: 16}, lr: 5e-5, seeds: [1]}
  # What the number of batches is worth, at loraga's rate.
  iters-4: &iters {method: loraga, init: {iters: 4}, lr: 5e-5, search: false, seeds: [1], recipe: {score_every: null}}
  iters-auto: {<<: *iters, method: auto-iters, init: {iters: 64, settled: 0.98}}
  # How the best rate moves with gamma and the rank.
  gamma-256: {method: loraga, init: {iters: 16, gamma: 256}, lr: 2e-4}
  rank-32: {method: loraga, lora: {r: 32}, init: {iters: 16}, lr: 5e-5}
  rank-64: {method: loraga, lora: {r: 64}, init: {iters: 16}, lr: 5e-5}
