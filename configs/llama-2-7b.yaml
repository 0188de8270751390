# The paper's init for Llama-2-7B on MetaMathQA (arXiv 2407.05000), for one GPU.
# The model is gated: accept its licence on the Hub, and log in. Needs the `data` extra.
model: meta-llama/Llama-2-7b-hf
dtype: bfloat16
data: {path: meta-math/MetaMathQA, prompt: query, response: response}
batch_size: 1
max_length: 1024
lora: {r: 8, lora_alpha: 16, use_rslora: true, target_modules: all-linear}
init: {iters: 32, gamma: 64}
output: out/llama-2-7b
