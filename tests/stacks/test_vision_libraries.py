"""timm's and torchvision's own models. They are imported late, since only `make test-stacks` has them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import loraga
from benchmarks.convergence.tasks.pictures import hold_norms
from tests import oracle, tiny

pytestmark = [pytest.mark.vision, pytest.mark.filterwarnings("error:.*may start random")]
PICTURES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CLASSES = 3


def scores(model):
    output = model(PICTURES)
    return output["out"] if isinstance(output, dict) else output


def loss_fn(model, _):
    logits = scores(model)
    return torch.nn.functional.cross_entropy(
        logits, PICTURES.argmax(1) if logits.ndim == 4 else torch.arange(4) % CLASSES
    )


def trained(base, folder, head, **options):
    """Returns the scores. The head has a rate of its own, and its step is whitened."""
    start = scores(base.eval())
    model = loraga.init(hold_norms(base).train(), [0, 1], 2, loss_fn=loss_fn, recipe="whitened", **options)
    tiny.train_with(model, [0, 1], *loraga.create_optimizer(model, 2), loss_fn=loss_fn).save_pretrained(
        folder
    )
    assert [key for key in load_file(folder / "loraga.tensors") if key.endswith(".gain")] == [f"{head}.gain"]
    assert (scores(model) - start).abs().max() > 0.01
    return scores(model)


@pytest.mark.parametrize(
    ("name", "head", "settings"),
    [("resnet10t", "fc", {}), ("test_vit", "head", {"img_size": 32}), ("test_convnext", "head.fc", {})],
)
def test_timm(name, head, settings, tmp_path):
    import timm

    def load(folder, **more):
        return timm.create_model(f"local-dir:{folder}", pretrained=True, **more).eval()

    torch.manual_seed(0)
    timm.models._hub.save_for_hf(
        timm.create_model(name, **settings), tmp_path / "base", model_args=settings, safe_serialization=True
    )
    expected = trained(load(tmp_path / "base", num_classes=CLASSES), run := tmp_path / "run", head)
    for reload in (oracle.stock_load, loraga.resume):
        oracle.assert_close(
            scores(reload(load(tmp_path / "base", num_classes=CLASSES), run).eval()), expected
        )
    oracle.assert_close(scores(load(loraga.merge(tmp_path / "base", run, tmp_path / "merged"))), expected)


@pytest.mark.parametrize(
    ("name", "head", "settings", "lora"),
    [
        ("resnet18", "fc", {}, None),
        ("squeezenet1_1", "classifier.1", {}, {"target_modules": ["squeeze", "expand3x3"]}),
        ("fcn_resnet50", "classifier.4", {"weights_backbone": None}, {"target_modules": ["conv2"]}),
    ],
)
def test_torchvision(name, head, settings, lora, tmp_path):
    import torchvision

    def make():
        torch.manual_seed(0)
        return torchvision.models.get_model(name, num_classes=CLASSES, **settings).eval()

    config = lora and tiny.lora(modules_to_save=["classifier"], **lora)
    expected = trained(make(), run := tmp_path / "run", head, lora_config=config)
    for reload in (oracle.stock_load, loraga.resume):
        oracle.assert_close(scores(reload(make(), run).eval()), expected)
    (tmp_path / "base").mkdir()
    save_file((merged := make()).state_dict(), tmp_path / "base/model.safetensors")
    merged.load_state_dict(
        load_file(loraga.merge(tmp_path / "base", run, tmp_path / "merged") / "model.safetensors")
    )
    oracle.assert_close(scores(merged), expected)
