"""The whole life of a run, checked at each stage. Every kind of layer and model goes through it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import loraga
from tests import oracle, tiny


def check_life(
    make, config, data, folder, *, loss_fn=None, capture=True, mergeable=True, rate=0.02, **options
):
    """`make()` builds the base model. Returns the trained model."""
    loss = loss_fn or tiny.default_loss

    def outputs(model):
        with torch.no_grad():
            batch = data[0]
            return tiny.logits(model.eval(), batch) if isinstance(batch, dict) else model.eval()(batch[0])

    model = loraga.init(make(), data, len(data), lora_config=config, loss_fn=loss_fn, **options)
    start = outputs(make())
    oracle.assert_close(outputs(model), start)
    if capture:
        fallbacks = [layer.name for layer in loraga.report(model).layers if layer.init == "plain"]
        assert oracle.worst_capture(model, make(), data, loss, skip=fallbacks) >= 0.99

    trained = outputs(tiny.train(model, data, loss, rate))
    assert (trained - start).abs().max() > 1e-3
    model.save_pretrained(folder / "run")
    oracle.assert_close(outputs(oracle.stock_load(make(), folder / "run")), trained)
    loraga.export(folder / "run", folder / "served")
    oracle.assert_close(outputs(oracle.stock_load(make(), folder / "served")), trained)
    if mergeable:
        oracle.assert_close(outputs(merged(make, folder)), trained)
    else:
        with pytest.raises(loraga.LoraGAError):
            merged(make, folder)

    resumed = loraga.resume(make(), folder / "run")
    for each in (model, resumed):
        torch.manual_seed(1)
        tiny.train(each, data[:2], loss, rate)
    oracle.assert_same_tensors(resumed, model, 0 if options.get("offset") != "weights" else 1e-5)
    return model


def merged(make, folder):
    base = make()
    if hasattr(base, "save_pretrained"):
        base.save_pretrained(folder / "base")
        out = loraga.merge(folder / "base", folder / "run", folder / "merged")
        model, problems = type(base).from_pretrained(out, output_loading_info=True)
        assert not any(problems.values()), problems
        return model
    (folder / "base").mkdir()
    save_file(base.state_dict(), folder / "base/model.safetensors")
    base.load_state_dict(
        load_file(loraga.merge(folder / "base", folder / "run", folder / "merged") / "model.safetensors")
    )
    return base
