# Kept out: an instruction-tuned model, with TRL's default loss and a LoRA config that many guides give.
setting:
  {task: chat-whole, model: HuggingFaceTB/SmolLM2-135M-Instruct, batch_size: 16, micro_batch: 8, steps: 16,
   tune_rows: 64, test_rows: 96, longest: 84}
lora: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 4}, seeds: [0, 1, 2]}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 0.5}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 4, rate_times: 4}}
  whitened-half: {<<: *ours, setting: {steps: 8}}
  lora: {method: lora, lr: 4.6e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 4.6e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
