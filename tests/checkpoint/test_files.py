"""The parts of a checkpoint, each against the library or the arithmetic that it must agree with."""

import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from loraga import LoraGAError
from loraga.checkpoint import sizes, tensorfile
from loraga.checkpoint.extras import read_extras, write_extras
from loraga.checkpoint.fingerprint import Sample, differences, sample_positions

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@pytest.mark.parametrize("name", DTYPES)
def test_tensors_are_read_and_rounded_as_torch_does(name, tmp_path):
    ties = 1 + torch.arange(12) / 256  # every other one lies midway between two bf16 values
    values = torch.cat([ties, -ties, torch.randn(12)]).view(4, 3, 3)
    stored = values.to(DTYPES[name])
    save_file({"other": torch.ones(5).double(), "weight": stored}, tmp_path / "file")
    entry = tensorfile.read_entries(tmp_path / "file")["weight"]
    assert np.array_equal(entry.read(), stored.double().numpy()) and entry.width == 9
    assert np.array_equal(entry.read_flat(7, 4), stored.double().flatten()[7:11].numpy())
    assert tensorfile.encode(values.numpy(), name) == stored.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("key", ["a", "ab", "abc"])
def test_a_file_copied_in_chunks_is_whole_and_aligned(key, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorfile, "CHUNK_BYTES", 16)
    tensors = {key: torch.arange(7), "last": torch.randn(9)}
    save_file(tensors, tmp_path / "source")
    entries = tensorfile.read_entries(tmp_path / "source").values()
    with (tmp_path / "copy").open("wb") as file:
        tensorfile.write_header(file, [(e.key, e.dtype, e.shape, e.size) for e in entries])
        assert file.tell() % 8 == 0
        file.writelines(chunk for entry in entries for chunk in entry.raw_chunks())
    torch.testing.assert_close(load_file(tmp_path / "copy"), tensors, atol=0, rtol=0)
    with pytest.raises(LoraGAError, match="is I64"):
        tensorfile.read_entries(tmp_path / "copy")[key].read()


def as_peft_builds(config):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abc"})
    get_peft_model(model, LoraConfig(target_modules=list(model), **config))
    return np.array([(layer.r["default"], layer.scaling["default"]) for layer in model.values()])


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("ranks", [{}, {"a": 2}])
def test_converted_sizes_give_each_layer_the_same_scaling(rslora, ranks):
    config = {"r": 6, "lora_alpha": 5, "use_rslora": rslora, "rank_pattern": ranks, "alpha_pattern": {"b": 3}}
    original = as_peft_builds(config)
    assert np.allclose(as_peft_builds(sizes.resized(config, 2)), original * (2, 1))
    assert np.allclose(as_peft_builds(sizes.portable(config)), original)
    assert sizes.portable(config)["use_rslora"] == (rslora and bool(ranks))
    assert as_peft_builds(sizes.unscaled(config)).tolist() == [[rank, 1] for rank, _ in original]
    assert sizes.same_size(config, sizes.resized(sizes.resized(config, 2), 0.5))
    assert not sizes.same_size(config, config | {"use_rslora": not rslora})


def test_a_whole_alpha_is_saved_as_an_integer():
    twice = sizes.portable(sizes.resized({"r": 4, "lora_alpha": 8, "use_rslora": True}, 2))
    assert repr(twice["lora_alpha"]) == "32"


def test_the_sampled_positions_are_those_of_released_checkpoints():
    assert sample_positions(50, 7) == (list(range(0, 48, 3)), 3)
    assert sample_positions(3, 10) == ([0, 1, 2], 5)


def turned(angles, quantised=False, shape=(2, 2)):
    """Layers whose distance from those of angle 0 is about their angle."""
    return {
        n: Sample.of(shape, [0.02 * math.cos(a), 0.02 * math.sin(a)], quantised)
        for n, a in zip("abc", angles, strict=False)
    }


@pytest.mark.parametrize(
    ("other", "different"),
    [
        (turned([0, 0.005, 0.05]), "c"),
        (turned([0, math.nan]), "b"),
        (turned([0.2, 0.2, 1.5], quantised=True), ""),
        (turned([0.2, 1.5, 1.5], quantised=True), "bc"),
        (turned([0], shape=(2, 3)), "a"),
    ],
)
def test_a_fingerprint_allows_for_rounding_and_for_one_bad_quantised_block(other, different):
    for pair in (turned([0, 0, 0]), other), (other, turned([0, 0, 0])):
        assert "".join(name[0] for name in differences(*pair)) == different


def test_weights_that_fp16_rounds_to_zero_are_the_same_weights():
    assert differences({"a": Sample.of((1, 1), [1e-8])}, {"a": Sample.of((1, 1), [0])}) == []


def test_extras_are_replaced_by_each_save_and_refused_if_damaged(tmp_path):
    write_extras(tmp_path, {"a": torch.tensor(3)})
    assert read_extras(tmp_path) == {"a": 3}
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(LoraGAError, match="truncated"):
        read_extras(tmp_path)
    write_extras(tmp_path, {})
    assert read_extras(tmp_path) == {} and not path.exists()
