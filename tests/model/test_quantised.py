"""Real bitsandbytes and torchao layers, on the CPU."""

import pytest
import torch
from peft import get_peft_model, prepare_model_for_kbit_training
from torchao.quantization import Int8WeightOnlyConfig
from transformers import BertForSequenceClassification, BitsAndBytesConfig, LlamaForCausalLM, TorchAoConfig

import loraga
from loraga.model.kinds import find_targets
from loraga.model.weights import sample_target
from tests import oracle, tiny
from tests.quantised import dequantised

CONFIGS = {
    "nf4": lambda: BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "fp4": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "int8": lambda: BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: TorchAoConfig(Int8WeightOnlyConfig()),
}
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny.llama().save_pretrained(folder)
    return folder


def load(folder, kind):
    # In train mode: in eval mode, on some CPUs, bitsandbytes repacks 4-bit weights for inference only.
    return LlamaForCausalLM.from_pretrained(
        folder, quantization_config=CONFIGS[kind](), device_map="cpu"
    ).train()


def stored(model):
    weights = [p for name, p in model.named_parameters() if "_proj" in name and "lora_" not in name]
    return [(type(weight), getattr(weight, "qdata", weight.data).tolist()) for weight in weights]


@pytest.mark.parametrize(
    ("kind", "prepared"),
    [*((kind, p) for kind in ("nf4", "fp4", "int8") for p in (False, True)), ("torchao", False)],
)
def test_a_whole_quantised_run(kind, prepared, base_folder, batches, tmp_path):
    def make():
        model = load(base_folder, kind)
        return prepare_model_for_kbit_training(model) if prepared else model

    base = make()
    before = stored(base)
    model = tiny.initialised(base)
    assert stored(model) == before
    assert torch.equal(tiny.logits(model), tiny.logits(make()))
    assert oracle.worst_capture(model, dequantised(make()), batches) >= 0.99

    tiny.train(model, batches).train().save_pretrained(tmp_path / "run")
    assert stored(model) == before
    trained = tiny.logits(model)
    assert (trained - tiny.logits(make())).abs().max() > 0.1
    # int8 rounds the activations too, which turns a last-bit difference into a whole step.
    oracle.assert_close(
        tiny.logits(oracle.stock_load(make(), tmp_path / "run").train()),
        trained,
        5e-3 if kind == "int8" else 2e-5,
    )
    assert torch.equal(tiny.logits(loraga.resume(make(), tmp_path / "run").train()), trained)

    on_full_precision = tiny.logits(loraga.resume(tiny.llama(), tmp_path / "run"))
    merged = LlamaForCausalLM.from_pretrained(
        loraga.merge(base_folder, tmp_path / "run", tmp_path / "merged")
    )
    oracle.assert_close(tiny.logits(merged), on_full_precision)
    with pytest.raises(loraga.LoraGAError, match="another base model"):
        loraga.resume(tiny.llama(seed=1), tmp_path / "run")


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_full_precision_run_resumes_on_the_quantised_model(kind, base_folder, batches, tmp_path):
    model = tiny.train(tiny.initialised(offset="weights"), batches)
    model.save_pretrained(tmp_path)
    oracle.assert_same_tensors(loraga.resume(load(base_folder, kind), tmp_path), model)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_whitened_recipe(kind, base_folder, batches, tmp_path):
    model = tiny.initialised(load(base_folder, kind), recipe="whitened")
    before = tiny.default_loss(model, batches[0])
    tiny.train_with(model, batches, *loraga.create_optimizer(model, 4, lr=1e-2)).train().save_pretrained(
        tmp_path
    )
    assert tiny.default_loss(model, batches[0]) < before - 0.05
    oracle.assert_close(tiny.logits(loraga.resume(load(base_folder, kind), tmp_path)), tiny.logits(model))


@pytest.mark.parametrize("kind", CONFIGS)
def test_weights_mode_is_refused(kind, base_folder):
    with pytest.raises(loraga.LoraGAError, match='quantised.*offset="adapter"'):
        tiny.initialised(load(base_folder, kind), offset="weights")


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_weight_scale_reads_quantised_weights(kind, base_folder):
    ours, exact = (
        oracle.factors(tiny.initialised(base, scale="weightS"))
        for base in (load(base_folder, kind), dequantised(load(base_folder, kind)))
    )
    for name, (a, _) in ours.items():
        assert float(a.norm()) == pytest.approx(float(exact[name][0].norm()), rel=1e-3)


def test_the_hook_and_dora_keep_the_quantised_layers(base_folder, batches):
    base = load(base_folder, "nf4")
    model = get_peft_model(base, loraga.prepare(base, batches, 4, lora_config=tiny.lora(use_dora=True)))
    assert type(model.get_base_model().model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    oracle.assert_close(tiny.logits(model), tiny.logits(load(base_folder, "nf4")))
    oracle.assert_same_tensors(
        model, tiny.initialised(load(base_folder, "nf4"), config=tiny.lora(use_dora=True)), 1e-6
    )


def test_fp16_compute_under_fp32_outputs_gets_a_loss_scale(base_folder, batches):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)

    def start(factor):
        base = LlamaForCausalLM.from_pretrained(base_folder, quantization_config=config, device_map="cpu")
        return tiny.initialised(base.train(), loss_fn=lambda model, batch: factor * model(**batch).loss)

    oracle.assert_same_subspaces(start(1e-5), start(1), 0.99)


def test_a_layer_with_packed_weights_is_probed_in_the_dtype_of_its_scales():
    """As GPTQ's and AWQ's kernels need."""

    class Packed(torch.nn.Linear):
        def forward(self, x):
            return x @ self.qweight.to(self.scales) * self.scales

    layer = Packed(16, 16, bias=False)
    model = get_peft_model(torch.nn.Sequential(layer), tiny.lora(target_modules=["0"]))
    del layer.weight
    layer.qweight, layer.scales = torch.arange(256).view(16, 16).char(), torch.full((16,), 0.5).half()
    (target,) = find_targets(model.get_base_model(), "default")
    assert sample_target(target).values == (0.5 * layer.qweight[8]).tolist()


def test_prepare_on_fp8_weights_keeps_the_factors_in_fp32(batches):
    class Upcasting(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight.to(x.dtype))

    def make():
        base = tiny.llama().requires_grad_(False)
        for block in base.model.layers:
            block.mlp.up_proj.__class__ = Upcasting
            block.mlp.up_proj.weight.data = block.mlp.up_proj.weight.data.to(torch.float8_e4m3fn)
        return base

    prepared = get_peft_model(make(), loraga.prepare(make(), batches, 4, lora_config=tiny.lora()))
    oracle.assert_same_tensors(prepared, tiny.initialised(make()))


def test_a_quantised_head_is_refused_with_a_remedy_that_works(tmp_path):
    tiny.bert().save_pretrained(tmp_path)
    data = [batch | {"labels": batch["input_ids"][:, 0] % 2} for batch in tiny.batches(2)]

    def classifier(**options):
        settings = BitsAndBytesConfig(load_in_4bit=True, **options)
        return BertForSequenceClassification.from_pretrained(
            tmp_path, quantization_config=settings, device_map="cpu"
        )

    with (
        oracle.unchanged(base := classifier()),
        pytest.raises(loraga.LoraGAError, match="llm_int8_skip_modules"),
    ):
        loraga.init(base, data, 2)
    model = loraga.init(classifier(llm_int8_skip_modules=["classifier", "bert.pooler"]), data, 2)
    assert model.get_base_model().classifier.modules_to_save["default"].weight.requires_grad
