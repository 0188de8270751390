# The paper's init for T5-base on CoLA (arXiv 2407.05000). It then trains for one epoch: batch 32,
# AdamW at 1e-4, cosine decay, 3% warm-up, no weight decay. Needs the `data` extra.
model: google-t5/t5-base
dtype: float32
data:
  path: nyu-mll/glue  # a Hub data set, streamed
  name: cola
  prompt: "classify the grammaticality of the text: {sentence}\nresult: "  # {column} makes a template
  response: label
  classes: [unacceptable, acceptable]  # what labels 0 and 1 stand for
batch_size: 1
max_length: 128
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}
init: {iters: 8, gamma: 16}
output: out/t5-base-cola
