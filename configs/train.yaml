# From a data file to an adapter and a merged model:  loraga train configs/train.yaml
model: HuggingFaceTB/SmolLM2-135M  # a Hub id or a folder
data:
  path: delivery-notes.jsonl  # beside this file
  prompt: note                # a standard layout needs neither of these
  response: record
held_out: 0.1
batch_size: 8
lora: {r: 8}
train:  # TrainingArguments' fields. With no learning_rate, one is chosen
  num_train_epochs: 1
merge: true
output: out/notes
