# Sentence embeddings, with the batch's other rows as the negatives. This task is kept out of all tuning.
setting:
  {task: retrieval, model: sentence-transformers/all-MiniLM-L6-v2, batch_size: 32, micro_batch: 32, steps: 64,
   tune_rows: 512, test_rows: 1024, longest: 32}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.\d+\..*\.(query|key|value|dense|[qkvo]_proj|fc1|fc2)'}

arms:
  lora: {method: lora, lr: 1.5e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1.5e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 32}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
