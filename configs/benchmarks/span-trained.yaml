# Question answering from a model whose head was trained on SQuAD.
setting:
  {task: span-head, model: distilbert/distilbert-base-cased-distilled-squad, batch_size: 16, micro_batch: 16, steps: 64,
   tune_rows: 512, test_rows: 512, longest: 24}
lora: {r: 8, lora_alpha: 16, use_rslora: true, task_type: QUESTION_ANS, target_modules: [q_lin, k_lin, v_lin, out_lin, lin1, lin2]}

arms:
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 32}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  lora: {method: lora, lr: 1e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
