# python -m loraga.integrations.llamafactory configs/stacks/llamafactory.yaml
loraga: {recipe: whitened, iters: 8}  # LoraGACallback's options. With no learning_rate, it chooses one

model_name_or_path: HuggingFaceTB/SmolLM2-135M
stage: sft
do_train: true
dataset_dir: configs/stacks
dataset: delivery_notes
template: default
output_dir: out/llamafactory
cutoff_len: 128
per_device_train_batch_size: 8
num_train_epochs: 1

finetuning_type: lora
lora_rank: 8
lora_alpha: 16
use_rslora: true
lora_target: all
