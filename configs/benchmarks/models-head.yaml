# The chosen rate behind a head, on other models than DistilBERT. XLM-RoBERTa is kept out of all tuning.
setting:
  {task: utility-head, model: FacebookAI/roberta-base, batch_size: 16, micro_batch: 16, steps: 56,
   tune_rows: 256, test_rows: 16, longest: 22}
lora: {r: 8, lora_alpha: 16, use_rslora: true, task_type: SEQ_CLS, target_modules: [query, key, value, intermediate.dense, output.dense]}

arms:
  roberta: &chosen {method: loraga, options: {recipe: whitened, iters: 8}}
  roberta-halved: &halved {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
  roberta-doubled: &doubled {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  bert: {<<: *chosen, setting: &bert {model: google-bert/bert-base-uncased}}
  bert-halved: {<<: *halved, setting: *bert}
  bert-doubled: {<<: *doubled, setting: *bert}
  bert-quadrupled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 4}, setting: *bert}
  xlm: {<<: *chosen, setting: &xlm {model: FacebookAI/xlm-roberta-base}}
  xlm-halved: {<<: *halved, setting: *xlm}
  xlm-doubled: {<<: *doubled, setting: *xlm}
  smollm2: {<<: *chosen, setting: &smollm2 {model: HuggingFaceTB/SmolLM2-135M}, lora: &linear {target_modules: all-linear}}
  smollm2-halved: {<<: *halved, setting: *smollm2, lora: *linear}
  smollm2-doubled: {<<: *doubled, setting: *smollm2, lora: *linear}
