"""Tiny models built from configs, and batches for them. Each builder gives the same weights every time."""

import torch
import transformers as hf
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import loraga

VOCABULARY = 96
RANK = 4
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = SIZES | {"num_key_value_heads": 2, "tie_word_embeddings": False, "use_cache": False}


def built(cls, config, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return cls(config).eval()


def llama(seed=0, **changes):
    return built(hf.LlamaForCausalLM, hf.LlamaConfig(**DECODER | changes), seed)


def gpt2(**changes):
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=48, n_layer=2, n_head=4, **no_dropout | changes)
    return built(hf.GPT2LMHeadModel, config)


def bert(cls=hf.BertForSequenceClassification, **changes):
    config = hf.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **changes)
    return built(cls, config)


def t5():
    sizes = {"d_model": 48, "d_kv": 12, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return built(hf.T5ForConditionalGeneration, config)


def tokenizer():
    """One token for each byte, and a chat template."""
    names = ["<pad>", "<s>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    made.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return made


def lora(**changes):
    return LoraConfig(
        **{"r": RANK, "lora_alpha": 8, "use_rslora": True, "target_modules": "all-linear"} | changes
    )


def batches(count=4, seed=0, rows=2, length=16):
    """Tokens that are as unevenly frequent as words, so that the gradient has leading directions."""
    generator = torch.Generator().manual_seed(seed)
    tokens = (torch.rand(count, rows, length, generator=generator) ** 3 * (VOCABULARY - 8)).long() + 3
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def initialised(base=None, data=None, config=None, **options):
    data = batches() if data is None else data
    return loraga.init(base or llama(), data, len(data), lora_config=config or lora(), **options)


def default_loss(model, batch):
    return model(**batch).loss


def train(model, data, loss_fn=default_loss, rate=0.02):
    """Plain SGD, which has no state to carry over a resume."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate)
    return train_with(model, data, optimizer, loss_fn=loss_fn)


def train_with(model, data, *steppers, loss_fn=default_loss):
    """`steppers` are an optimizer and perhaps its schedule."""
    for batch in data:
        loss_fn(model.train(), batch).backward()
        for stepper in steppers:
            stepper.step()
        steppers[0].zero_grad()
    return model.eval()


@torch.no_grad()
def logits(model, batch=None, **more):
    output = model(**(batch or batches(1, seed=99)[0]), **more)
    return getattr(output, "logits", output)
