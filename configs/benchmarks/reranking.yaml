# A reranker, whose head is already trained.
setting:
  {task: reranking, model: cross-encoder/ms-marco-MiniLM-L6-v2, batch_size: 16, micro_batch: 16, steps: 48,
   tune_rows: 384, test_rows: 512, longest: 40}
lora: {r: 8, lora_alpha: 16, use_rslora: true, task_type: SEQ_CLS, target_modules: [query, key, value, dense]}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 24}}
  head-frozen: {<<: *ours, lora: {task_type: null}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  lora: {method: lora, lr: 1.5e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1.5e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
