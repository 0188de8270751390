# Detection, with a new head for the classes. It needs timm.
setting:
  {task: detection, model: facebook/detr-resnet-50, batch_size: 4, micro_batch: 4, steps: 64,
   tune_rows: 64, test_rows: 96, longest: 128}
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: '.*\.([qkvo]_proj|fc1|fc2)|bbox_predictor\.layers\.[01]', modules_to_save: [class_labels_classifier]}

arms:
  lora: {method: lora, lr: 1e-3, seeds: [0, 1, 2]}
  lora-betas: {method: lora, lr: 1e-3, betas: [[0.6, 0.95], [0.8, 0.975]], seeds: [0, 1, 2]}
  lora-fast-head: {method: lora-fast-head, options: {ratio: 10, head_first: true}, lr: 1e-3, betas: [[0.6, 0.95]], seeds: [0, 1, 2]}
  whitened: &ours {method: loraga, options: {recipe: whitened, iters: 8}, seeds: [0, 1, 2]}
  whitened-half: {<<: *ours, setting: {steps: 32}}
  rate-doubled: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 2}}
  rate-halved: {method: loraga, options: {recipe: whitened, iters: 8, rate_times: 0.5}}
