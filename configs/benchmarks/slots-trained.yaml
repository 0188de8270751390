# Token classification from a model whose head was trained on named entities. It is kept out of all tuning.
setting:
  {task: slots-head, model: dslim/bert-base-NER, batch_size: 16, micro_batch: 16, steps: 48,
   tune_rows: 512, test_rows: 512, longest: 24}
lora: {r: 8, lora_alpha: 16, use_rslora: true, task_type: TOKEN_CLS, target_modules: [query, key, value, dense]}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 24}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  lora: {method: lora, lr: 1e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
