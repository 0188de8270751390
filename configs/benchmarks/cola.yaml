# The LoRA-GA paper's recipe for T5-base on CoLA. It publishes 80.57 for LoRA-GA and 69.35 for LoRA.
recipe:
  task: cola
  model: google-t5/t5-base
  batch_size: 32
  micro_batch: 32
  warmup: 0.03
  tune_rows: 1000
  init_in_file_order: true
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}

arms:
  loraga: {method: loraga, init: {iters: 8}, lr: 1e-4, search: false, seeds: [1, 2, 3]}
  loraga-exact: {method: loraga, init: {iters: 8, estimator: exact}, lr: 1e-4, search: false, seeds: [1, 2, 3]}
  paper-lora: {method: lora, lora: {use_rslora: false}, lr: 1e-4, search: false, seeds: [1]}
  lora: {method: lora, lr: 1e-3, search_on_test: true, seeds: [1]}
