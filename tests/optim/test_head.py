"""A new head under the whitened recipe."""

import copy
import io
import json
from collections import OrderedDict

import pytest
import torch
import transformers as hf
from peft import get_peft_model
from safetensors.torch import save_file

import loraga
from tests import oracle, tiny
from tests.recipes.test_whitened import WHITENED, saved_whitener


def classifier(classes=3):
    return tiny.bert(num_labels=classes)


def labelled(count=16, classes=3, rows=4):
    return [
        {"input_ids": batch["input_ids"], "labels": batch["input_ids"][:, 0] % classes}
        for batch in tiny.batches(count, rows=rows)
    ]


def config(**changes):
    return tiny.lora(**{"target_modules": ["query", "value"], "task_type": "SEQ_CLS"} | changes)


def initialised(classes=3, **options):
    return tiny.initialised(classifier(classes), labelled(classes=classes), config(), **WHITENED | options)


def head_of(model):
    return model.get_base_model().classifier.modules_to_save["default"]


def peaks(optimizer):
    return [group["initial_lr"] for group in optimizer.param_groups]


def weighted_inputs(base, data):
    """The head's inputs, each times the length of its output's gradient; and those lengths."""
    inputs = []
    base.classifier.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    outputs = [base(**batch) for batch in data]
    lengths = torch.cat([torch.autograd.grad(each.loss, each.logits)[0] for each in outputs]).norm(dim=1)
    return torch.cat(inputs) * lengths[:, None], lengths


@pytest.mark.parametrize(("classes", "counted"), [(3, 3), (50, 32)])
def test_its_whitener_gain_and_rate_are_the_documented_ones(classes, counted, tmp_path):
    (model := initialised(classes)).save_pretrained(tmp_path)
    rows, lengths = weighted_inputs(classifier(classes), labelled(classes=classes))
    _, values, vectors = torch.linalg.svd(rows.double())
    rest = 0.05 * values.square().sum() / 32  # the floor: nearly all of it is one shared vector
    shrunk = ((1 + (values.square() / rest).clamp(min=1)) / 2) ** (-0.75 / 2)
    assert shrunk[0] < 0.2
    oracle.assert_close(saved_whitener(tmp_path, "classifier", "A"), vectors.T * shrunk @ vectors, 2e-3)
    gain = oracle.load_file(tmp_path / "loraga.tensors")["classifier.gain"]
    assert float(gain) == pytest.approx(
        min(20**0.5, float(values.norm() / (values * shrunk).norm())), rel=1e-3
    )

    reach = 8 * float(rows.norm() / lengths.norm())
    for_run = (16 / 516) ** 0.5 * (40 / 128) ** (1 / 3)
    expected = 1.3 * for_run * counted**0.5 / reach
    assert peaks(loraga.create_optimizer(model, 120)[0])[1] == pytest.approx(expected, rel=1e-3)


def terrain_in(folder):
    return json.loads((folder / "loraga.json").read_text())["terrain"]


def inputs_and_gradients(model, names, data):
    """For each module, with tokens as rows: its inputs, their gradients, and its outputs' gradients."""
    calls = {name: [] for name in names}
    for name, module in names.items():
        module.register_forward_hook(lambda _, args, out, name=name: calls[name].append((args[0], out)))
    model.enable_input_require_grads()
    loss = sum(model(**batch).loss for batch in data)

    def rows(tensors):
        return torch.cat([tensor.detach().flatten(0, -2) for tensor in tensors]).double()

    sides = {name: list(zip(*pairs, strict=True)) for name, pairs in calls.items()}
    return {
        name: (rows(xs), *(rows(torch.autograd.grad(loss, each, retain_graph=True)) for each in (xs, ys)))
        for name, (xs, ys) in sides.items()
    }


@pytest.mark.parametrize(
    ("cls", "first", "rows_differ"),
    [
        (hf.LlamaForSequenceClassification, "score.modules_to_save.default", True),
        (hf.RobertaForSequenceClassification, "classifier.modules_to_save.default.dense", False),
    ],
)
def test_the_factors_rate_follows_how_far_a_step_moves_its_inputs(cls, first, rows_differ, tmp_path):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    base = tiny.built(cls, cls.config_class(**tiny.SIZES | no_dropout, num_labels=3, pad_token_id=0))
    lora = config(target_modules=["v_proj" if rows_differ else "value"], lora_alpha=64)
    data = labelled()
    for batch in data:
        batch["input_ids"] = batch["input_ids"].index_fill(1, torch.tensor(0), 1)  # as a tokenizer would
    model = tiny.initialised(base, data, lora, **WHITENED).eval()
    model.save_pretrained(tmp_path)
    steepness = terrain_in(tmp_path)["feature_steepness"]
    layers = {name: module for name, module in base.named_modules() if hasattr(module, "lora_A")}
    seen = inputs_and_gradients(model, layers | {"head": base.get_submodule(first)}, data)

    x, dx, dy = seen.pop("head")
    energies = torch.linalg.svdvals(x * dy.norm(dim=1, keepdim=True)).square() / dy.square().sum()
    assert bool(energies[1:].sum() > 0.02 * energies.sum()) == rows_differ
    to_the_inputs = max(energies[1:].sum(), 0.02 * energies.sum()) / 64 * dx.square().sum()
    to_a_step = 0
    for name, (x, _, dy) in seen.items():
        through_a = (
            layers[name].scaling["default"] * x @ layers[name].lora_A["default"].weight.detach().double().T
        )
        left = (dy @ saved_whitener(tmp_path, name, "B")).square().sum() / dy.square().sum()
        to_a_step += (dy.square().sum(1) * through_a.square().sum(1)).sum() * left
    # The init knows a covariance's other directions only by their mean.
    assert steepness == pytest.approx(float(to_a_step / to_the_inputs) ** 0.5, rel=0.1)
    for_run = (16 / 516) ** 0.5 * (40 / 128) ** (1 / 3) * 256 / (256 + 128)
    assert peaks(loraga.create_optimizer(model, 120)[0])[0] == pytest.approx(0.07 * for_run / steepness)


def test_a_loss_that_goes_mostly_past_it_leaves_the_factors_half_of_their_usual_rate():
    def loss(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.hidden_states[-1][..., 0].mean() + 1e-6 * output.loss

    without, behind = (
        loraga.create_optimizer(tiny.initialised(classifier(), labelled(), c, loss_fn=loss, **WHITENED), 40)[
            0
        ]
        for c in (config(task_type=None, lora_alpha=1024), config(lora_alpha=1024))
    )
    assert peaks(behind)[0] == pytest.approx(peaks(without)[0] / 2)


@pytest.mark.parametrize(("steps", "ours", "usual"), [(20, 6, 1), (200, 40, 10), (2000, 100, 100)])
def test_the_factors_warm_up_for_longer_than_it_does(steps, ours, usual):
    _, schedule = loraga.create_optimizer(initialised(), steps)
    assert [max(range(steps), key=share) for share in schedule.lr_lambdas] == [ours, usual]


def bert_for(cls):
    return tiny.built(cls, cls.config_class(**tiny.SIZES, num_labels=2))


@pytest.mark.parametrize("task_type", ["TOKEN_CLS", None])
def test_a_token_classifier_s_rate_does_not_rise(task_type):
    data = [each | {"labels": each["input_ids"] % 2} for each in labelled()]
    lora = config(task_type=task_type, lora_alpha=1024)
    model = tiny.initialised(bert_for(hf.BertForTokenClassification), data, lora, **WHITENED)
    assert loraga.create_optimizer(model, 40)[0].param_groups[0]["most_rise"] == 1


def test_soft_labels_count_as_the_same_labels():
    soft = [each | {"labels": torch.eye(3)[each["labels"]]} for each in labelled()]

    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch["input_ids"]).logits, batch["labels"])

    models = initialised(), tiny.initialised(classifier(), soft, config(), loss_fn=loss, **WHITENED)
    by_index, by_share = (peaks(loraga.create_optimizer(model, 40)[0]) for model in models)
    assert by_share == pytest.approx(by_index, rel=1e-3)


def test_the_rates_are_the_same_if_the_labels_come_another_way():
    pairs = [(batch["input_ids"], batch["labels"]) for batch in labelled()]

    def loss(model, pair):
        return torch.nn.functional.cross_entropy(model(pair[0]).logits, pair[1])

    models = initialised(), tiny.initialised(classifier(), pairs, config(), loss_fn=loss, **WHITENED)
    by_key, by_pairs = (peaks(loraga.create_optimizer(model, 40)[0]) for model in models)
    assert by_pairs == pytest.approx(by_key, rel=1e-3)


def test_a_question_counts_as_two_labels(tmp_path):
    data = [
        {"input_ids": each["input_ids"], "start_positions": each["labels"], "end_positions": each["labels"]}
        for each in labelled(rows=5)
    ]
    base = bert_for(hf.BertForQuestionAnswering)
    tiny.initialised(base, data, config(task_type="QUESTION_ANS"), **WHITENED).save_pretrained(tmp_path)
    assert terrain_in(tmp_path)["labels"] == 10


def test_its_step_is_nadam_s_in_its_coordinates_times_the_gain(tmp_path):
    (model := initialised()).save_pretrained(tmp_path)
    whitener = saved_whitener(tmp_path, "classifier", "A").float()
    gain = oracle.load_file(tmp_path / "loraga.tensors")["classifier.gain"]
    weight, change = head_of(model).weight, torch.zeros(3, 64)
    start = weight.detach().clone()
    ours, _ = loraga.create_optimizer(model, 10**9, lr=1e-3, betas=(0.6, 0.95))
    stock = torch.optim.NAdam([change], 1e-3, (0.6, 0.95), momentum_decay=1e6)
    for group in ours.param_groups:
        group |= {"lr": 1e-3, "max_grad_norm": None}
    for batch in labelled(3):
        model(**batch).loss.backward()
        change.grad = weight.grad @ whitener
        stock.step(), ours.step(), ours.zero_grad()
    assert gain > 2
    oracle.assert_close(weight.detach() - start, gain * change @ whitener, 1e-3)


def test_the_user_s_rate_wins_and_what_is_not_a_head_keeps_the_safe_one():
    lora = config(lora_alpha=1, modules_to_save=["pooler"])
    model = tiny.initialised(classifier(), labelled(), lora, **WHITENED)
    optimizer, _ = loraga.create_optimizer(model, 10)
    assert optimizer.param_groups[1]["params"] == list(head_of(model).parameters())
    assert peaks(optimizer)[1] > peaks(optimizer)[2] == 3e-4
    assert peaks(loraga.create_optimizer(model, 10, lr=0.5)[0]) == [0.5] * 3


def test_lora_ga_trains_it_with_the_other_parameters():
    model = tiny.initialised(classifier(), labelled(), config(lora_alpha=0.1, modules_to_save=["pooler"]))
    assert peaks(loraga.create_optimizer(model, 10)[0])[1:] == [3e-4]


def test_a_head_that_the_loss_does_not_use_is_left_plain():
    def loss(model, batch):
        return model(batch["input_ids"], output_hidden_states=True).hidden_states[-1][..., 0].mean()

    model = tiny.initialised(classifier(), labelled(), config(lora_alpha=1), loss_fn=loss, **WHITENED)
    assert peaks(loraga.create_optimizer(model, 10)[0])[1] == 3e-4


def test_a_checkpoint_without_the_head_s_statistics_trains_it_plainly(tmp_path):
    initialised().save_pretrained(tmp_path)
    record = json.loads((tmp_path / "loraga.json").read_text())
    del record["terrain"]["head_steepness"], record["terrain"]["feature_steepness"]
    (tmp_path / "loraga.json").write_text(json.dumps(record))
    tensors = oracle.load_file(tmp_path / "loraga.tensors")
    save_file(
        {k: t.clone() for k, t in tensors.items() if "classifier" not in k}, tmp_path / "loraga.tensors"
    )
    model = loraga.resume(classifier(), tmp_path)
    optimizer, schedule = loraga.create_optimizer(model, 10)
    tiny.train_with(model, labelled(1), optimizer, schedule)
    state = optimizer.state[head_of(model).weight]
    assert peaks(optimizer)[1] <= 3e-4 and state["gain"] == 1 and not state["shrink"].any()


@pytest.mark.parametrize(
    ("cls", "settings", "layers"),
    [
        (hf.RobertaForSequenceClassification, {}, ["classifier.dense", "classifier.out_proj"]),
        (hf.LlamaForSequenceClassification, {"pad_token_id": 0}, ["score"]),
        (hf.BertForSequenceClassification, {"num_labels": 1}, ["classifier"]),
        (hf.BertForTokenClassification, {}, ["classifier"]),
    ],
)
def test_each_kind_of_head_is_found_and_the_init_leaves_it_as_it_was(cls, settings, layers, tmp_path):
    base = tiny.built(cls, cls.config_class(**tiny.SIZES | {"num_labels": 3} | settings))
    data = labelled(4)
    for batch in data:
        if cls is hf.BertForTokenClassification:
            batch["labels"] = batch["input_ids"] % 3
        elif base.config.num_labels == 1:
            batch["labels"] = batch["labels"].float()
    before = tiny.logits(base, data[0])
    model = loraga.init(copy.deepcopy(base), data, 4, **WHITENED)
    assert torch.equal(tiny.logits(model.eval(), data[0]), before)
    tiny.train_with(model, data, *loraga.create_optimizer(model, 4)).save_pretrained(tmp_path)
    gains = {k: t for k, t in oracle.load_file(tmp_path / "loraga.tensors").items() if k.endswith(".gain")}
    assert sorted(gains) == [f"{layer}.gain" for layer in layers] and min(gains.values()) > 1
    oracle.assert_close(tiny.logits(oracle.stock_load(base, tmp_path), data[0]), tiny.logits(model, data[0]))


class OwnClassifier(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(tiny.VOCABULARY, 16)
        self.block = torch.nn.Sequential(OrderedDict(up=torch.nn.Linear(16, 24), fc=torch.nn.Linear(24, 16)))
        self.add_module(name, torch.nn.Linear(16, 3))

    def forward(self, input_ids, labels):
        embedding, block, last = self.children()
        return {"loss": torch.nn.functional.cross_entropy(last(block(embedding(input_ids[:, 0]))), labels)}


@pytest.mark.parametrize("name", ["fc", "head", "heads"])
def test_a_last_layer_trains_the_same_under_timm_s_and_torchvision_s_names(name):
    """The block's `fc` is saved too, and is no head."""

    def trained(name):
        lora = tiny.lora(target_modules=["up"], modules_to_save=["fc", name])
        model = tiny.initialised(OwnClassifier(name), labelled(), lora, **WHITENED)
        steppers = loraga.create_optimizer(model, 16)
        assert len(set(peaks(steppers[0]))) == 3
        tiny.train_with(model, labelled(), *steppers, loss_fn=lambda model, batch: model(**batch)["loss"])
        return list(model.parameters())

    assert all(torch.equal(*pair) for pair in zip(trained(name), trained("classifier"), strict=True))


def test_a_resumed_run_is_exact(tmp_path):
    model, data = initialised(), labelled(4)
    steppers = loraga.create_optimizer(model, 4)
    tiny.train_with(model, data[:2], *steppers).save_pretrained(tmp_path)
    torch.save([each.state_dict() for each in steppers], file := io.BytesIO())
    tiny.train_with(model, data[2:], *steppers)

    resumed = loraga.resume(classifier(), tmp_path)
    again = loraga.create_optimizer(resumed, 4)
    assert peaks(again[0]) == peaks(steppers[0])
    for each, state in zip(again, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        each.load_state_dict(state)
    oracle.assert_same_tensors(tiny.train_with(resumed, data[2:], *again), model)


def test_a_prepared_config_carries_it():
    data, base = labelled(), classifier()
    prepared = get_peft_model(base, loraga.prepare(base, data, 16, lora_config=config(), **WHITENED))
    models = [tiny.train_with(m, data, *loraga.create_optimizer(m, 16)) for m in (prepared, initialised())]
    oracle.assert_same_tensors(*models)


def test_a_zero_head_is_refused_by_name():
    torch.nn.init.zeros_((base := classifier()).classifier.weight)
    with oracle.unchanged(base), pytest.raises(loraga.LoraGAError, match="head's weights are not zero"):
        tiny.initialised(base, labelled(2), config(), **WHITENED)
