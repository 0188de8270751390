"""The real Trainer, SFTTrainer and DPOTrainer."""

import math

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import BitsAndBytesConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer, SFTConfig, SFTTrainer

import loraga
from tests import oracle, tiny
from tests.ranks import run_ranks
from tests.trainers import QUIET, trainer_for


def by_route(route, offset, folder, data_seed=0):
    """The model and the callbacks."""
    data, config = tiny.batches(seed=data_seed), tiny.lora(lora_dropout=0.1 * (offset == "adapter"))
    if route == "init":
        return tiny.initialised(data=data, config=config, offset=offset), None
    if route == "prepare":
        return get_peft_model(
            tiny.llama(), loraga.prepare(tiny.llama(), data, 4, lora_config=config, offset=offset)
        ), None
    if route == "resume":
        return loraga.resume(tiny.llama(), folder), None

    def loss_fn(model, batch):
        assert data_seed == 0, "a resumed run must not estimate"
        return model(**batch).loss

    return get_peft_model(tiny.llama(), config), [loraga.LoraGACallback(2, offset=offset, loss_fn=loss_fn)]


def continue_run(route, offset, folder):
    torch.manual_seed(99)
    model, callbacks = by_route(route, offset, folder / "checkpoint-2", data_seed=5)
    trainer_for(model, folder / "continued", callbacks).train(
        resume_from_checkpoint=str(folder / "checkpoint-2")
    )
    return oracle.saved_tensors(model), tiny.logits(model.eval()), loraga.report(model).layers


@pytest.mark.parametrize("offset", ["adapter", "weights"])
@pytest.mark.parametrize("route", ["init", "prepare", "resume", "callback"])
def test_a_run_resumed_in_a_new_process_equals_the_uninterrupted_one(route, offset, tmp_path):
    model, callbacks = by_route("init" if route == "resume" else route, offset, None)
    trainer_for(model, tmp_path, callbacks).train()
    ((tensors, logits, layers),) = run_ranks(1, continue_run, route, offset, tmp_path)
    oracle.assert_same_tensors(tensors, model, 0 if offset == "adapter" else 1e-4)
    oracle.assert_close(logits, tiny.logits(model.eval()), 0 if offset == "adapter" else 1e-4)
    assert layers == loraga.report(model).layers


@pytest.mark.parametrize("offset", ["adapter", "weights"])
def test_load_best_model_at_end(offset, tmp_path):
    model = tiny.initialised(offset=offset)
    worst_is_best = {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_for(
        model, tmp_path, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, **worst_is_best
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    oracle.assert_close(
        tiny.logits(model.eval()), tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / "checkpoint-2"))
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: get_peft_model(tiny.llama(), tiny.lora(r=8, lora_alpha=8 * 2**0.5)),
        lambda: tiny.initialised(config=tiny.lora(lora_alpha=2)),
        lambda: tiny.initialised(tiny.llama(seed=1)),
    ],
    ids=["plain LoRA of the same shape", "another alpha", "another base"],
)
def test_trainer_s_resume_refuses_another_run(make, tmp_path):
    trainer_for(make(), tmp_path, max_steps=2).train()
    model = tiny.initialised()
    before = oracle.saved_tensors(model)
    with pytest.raises(loraga.LoraGAError):
        trainer_for(model, tmp_path).train(resume_from_checkpoint=True)
    oracle.assert_same_tensors(model, before)


def test_the_callback_estimates_from_the_trainer_s_batches_and_leaves_their_order(tmp_path):
    seen = {}
    for name, callbacks in (("plain", None), ("ours", [loraga.LoraGACallback(4)])):
        model, seen[name] = get_peft_model(tiny.llama(), tiny.lora()), []
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args, log=seen[name]: log.append(args[0])
        )
        trainer_for(model, tmp_path / name, callbacks, learning_rate=0, max_steps=8, save_steps=100).train()
    assert torch.equal(torch.stack(seen["ours"][4:]), torch.stack(seen["plain"]))
    data = [{"input_ids": ids, "labels": ids} for ids in seen["ours"][:4]]
    assert oracle.worst_capture(model, tiny.llama(), data) >= 0.99


def test_a_model_that_was_never_initialised_does_not_train(batches, tmp_path):
    model = get_peft_model(tiny.llama(), tiny.lora())
    trainer = trainer_for(model, tmp_path, [loraga.LoraGACallback(2)])
    trainer.remove_callback(loraga.LoraGACallback)
    with pytest.raises(loraga.LoraGAError, match="waiting for its LoRA-GA init"):
        trainer.train()
    with pytest.raises(loraga.LoraGAError, match="waiting for its LoRA-GA init"):
        trainer.save_model()
    with pytest.raises(loraga.LoraGAError, match="needs a model with a LoRA adapter"):
        trainer_for(tiny.llama(), tmp_path, [loraga.LoraGACallback()])


def trl_arguments(route, folder):
    base, config = LlamaForCausalLM.from_pretrained(folder), tiny.lora(task_type="CAUSAL_LM")
    if route == "callback":
        return {"model": base, "peft_config": config, "callbacks": [loraga.LoraGACallback(2)]}
    if route == "prepare":
        return {"model": base, "peft_config": loraga.prepare(base, tiny.batches(), 4, lora_config=config)}
    return {"model": tiny.initialised(base, config=config, offset=route)}


PROMPTS = [f"What is {n} and {n + 3}?" for n in range(8)]
TRL = QUIET | {"max_steps": 3, "save_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
ROUTES = ["adapter", "weights", "prepare", "callback"]


def check_trained_and_saved(trainer, model_folder, checkpoint):
    model, base = trainer.model.eval(), LlamaForCausalLM.from_pretrained(model_folder)
    assert {layer.init for layer in loraga.report(model).layers} == {"lora-ga"}
    assert (tiny.logits(model) - tiny.logits(base)).abs().max() > 0.01
    oracle.assert_close(tiny.logits(oracle.stock_load(base, checkpoint)), tiny.logits(model))


@pytest.mark.parametrize("route", ROUTES)
def test_sft_trainer(route, model_folder, tmp_path):
    data = Dataset.from_list(
        [{"prompt": p, "completion": f" It is {2 * n + 3}."} for n, p in enumerate(PROMPTS)]
    )
    trainer = SFTTrainer(
        args=SFTConfig(tmp_path, **TRL), train_dataset=data, **trl_arguments(route, model_folder)
    )
    trainer.train()
    check_trained_and_saved(trainer, model_folder, tmp_path / "checkpoint-3")


@pytest.mark.parametrize("route", ROUTES)
def test_dpo_starts_at_ln_2_and_its_reference_stays_the_base(route, model_folder, tmp_path):
    rows = [
        {"prompt": p, "chosen": f" It is {2 * n + 3}.", "rejected": " No idea."}
        for n, p in enumerate(PROMPTS)
    ]
    arguments = trl_arguments(route, model_folder)
    trainer = DPOTrainer(args=DPOConfig(tmp_path, **TRL), train_dataset=Dataset.from_list(rows), **arguments)
    batch = next(iter(trainer.get_train_dataloader()))
    before = trainer.compute_ref_log_probs(trainer.model, batch)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    oracle.assert_close(trainer.compute_ref_log_probs(trainer.model, batch), before, 1e-3)
    check_trained_and_saved(trainer, model_folder, tmp_path / "checkpoint-3")


def test_a_rate_that_is_chosen_for_dpo_comes_with_a_warning_and_does_not_rise(model_folder, tmp_path):
    rows = [{"prompt": prompt, "chosen": " It is.", "rejected": " No idea."} for prompt in PROMPTS]
    settings = {name: value for name, value in TRL.items() if name != "learning_rate"} | {"max_steps": 12}
    arguments = trl_arguments("callback", model_folder)
    arguments["callbacks"] = [loraga.LoraGACallback(2, recipe="whitened")]
    trainer = DPOTrainer(
        args=DPOConfig(tmp_path, **settings), train_dataset=Dataset.from_list(rows), **arguments
    )
    with pytest.warns(loraga.LoraGAWarning, match="too high for DPOTrainer. Set learning_rate"):
        trainer.train()
    assert trainer.optimizer.param_groups[0]["most_rise"] == 1


@pytest.mark.parametrize("route", ["adapter", "callback"])
def test_the_callback_undoes_trl_s_cast_of_a_quantised_model_s_adapter(route, model_folder, tmp_path):
    def load():
        return LlamaForCausalLM.from_pretrained(
            model_folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
        ).train()

    config = tiny.lora(task_type="CAUSAL_LM")
    given = (
        {"model": load(), "peft_config": config}
        if route == "callback"
        else {"model": tiny.initialised(load(), config=config)}
    )
    arguments = SFTConfig(tmp_path, **TRL | {"bf16": True, "learning_rate": 0})
    trainer = SFTTrainer(
        args=arguments,
        train_dataset=Dataset.from_dict({"text": PROMPTS}),
        callbacks=[loraga.LoraGACallback(2)],
        **given,
    )
    trainer.train()
    assert {p.dtype for p in trainer.model.parameters() if p.requires_grad} == {torch.float32}
    oracle.assert_close(
        tiny.logits(oracle.stock_load(load(), tmp_path / "checkpoint-3").train()), tiny.logits(load())
    )


def test_the_callback_uses_a_trainer_s_own_loss_function(tmp_path):
    def summed_loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return (
            torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
            / num_items_in_batch
        )

    model = get_peft_model(tiny.llama(), tiny.lora())
    trainer = trainer_for(model, tmp_path, [loraga.LoraGACallback(4)], learning_rate=0)
    trainer.compute_loss_func = summed_loss
    trainer.train()
    assert oracle.worst_capture(model, tiny.llama(), tiny.batches(8, rows=1)) >= 0.99


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def test_grpo_trainer_with_the_callback(model_folder, tmp_path):
    arguments = GRPOConfig(tmp_path, **TRL, num_generations=2, max_completion_length=12)
    data = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(
        args=arguments, reward_funcs=reward, train_dataset=data, **trl_arguments("callback", model_folder)
    )
    trainer.train()
    check_trained_and_saved(trainer, model_folder, tmp_path / "checkpoint-3")


@pytest.mark.parametrize(("cls", "config"), [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)])
def test_an_online_init_reads_whole_generations_under_accumulation(cls, config, model_folder, tmp_path):
    def factors(size, iters):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        settings = TRL | sizes | {"max_steps": 1, "learning_rate": 0}
        arguments = config(tmp_path, **settings, num_generations=4, max_completion_length=12)
        ours = {"callbacks": [loraga.LoraGACallback(iters, estimator="exact")]}
        data, options = Dataset.from_dict({"prompt": PROMPTS}), trl_arguments("callback", model_folder) | ours
        (trainer := cls(args=arguments, reward_funcs=reward, train_dataset=data, **options)).train()
        return oracle.saved_tensors(trainer.model)

    found, expected = factors(2, iters=7), factors(8, iters=2)
    for name in expected:
        oracle.assert_close(found[name], expected[name], 1e-2)


def test_gkd_s_init_learns_from_the_student_s_own_completions(model_folder, tmp_path):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": "7"}] for text in PROMPTS]
    trainer = GKDTrainer(
        teacher_model=tiny.llama(seed=1, vocab_size=260),
        args=GKDConfig(tmp_path, **TRL, lmbda=1, max_new_tokens=24),
        train_dataset=Dataset.from_dict({"messages": turns}),
        processing_class=tiny.tokenizer(),
        **trl_arguments("callback", model_folder),
    )
    trainer.train()
    assert 24 < trainer.model.peft_config["default"].record.terrain.labels <= 48  # the data's replies have 4
