"""Which adapter a folder stands for, what is said of it, and how a new folder appears."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import loraga
from loraga import LoraGAError, LoraGAWarning
from loraga.checkpoint.diffusers_files import WEIGHTS_FILE as DIFFUSERS_FILE
from loraga.checkpoint.fingerprint import Sample
from loraga.checkpoint.folder import Checkpoint, check_same_size
from loraga.checkpoint.locations import check_vacant, local_folder, new_folder, writing
from loraga.checkpoint.record import Record
from loraga.checkpoint.sizes import resized

CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 6}


def factors(path="layer", a="lora_A.weight", b="lora_B.weight", rank=2):
    return {f"{path}.{a}": torch.randn(rank, 5), f"{path}.{b}": torch.randn(3, rank)}


def adapter(folder, tensors=None, when=1, **changes):
    folder.mkdir(exist_ok=True)
    save_file(tensors or factors(), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "trainer_state.json").write_text("{}")
    for path in folder.iterdir():
        os.utime(path, (when, when))
    return folder


@pytest.mark.parametrize("changes", [{"peft_type": "IA3"}, {"r": "2"}, {"r": 0}, {"lora_alpha": None}])
def test_a_config_that_is_not_a_lora_s_is_refused(changes, tmp_path):
    with pytest.raises(LoraGAError, match="does not describe a LoRA"):
        Checkpoint.find(adapter(tmp_path, **changes))


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        (factors(b="bias"), {}, "missing or empty"),
        (factors(rank=0), {}, "missing or empty"),
        (factors() | {"layer.lora_A.weight": torch.ones(2)}, {}, "missing or empty"),
        ({"bias": torch.ones(2)}, {}, "no LoRA factors"),
        (factors(rank=4), {}, "but not in the weights"),
        (factors(), {"use_qalora": True}, "use_qalora"),
    ],
)
def test_factors_that_are_not_the_config_s_update_are_not_merged(tensors, changes, message, tmp_path):
    (base := tmp_path / "base").mkdir()
    save_file({"layer.weight": torch.ones(3, 5)}, base / "model.safetensors")
    with pytest.raises(LoraGAError, match=message):
        loraga.merge(base, adapter(tmp_path / "run", tensors, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("adapter_config.json", "[]", "JSON object"),
        ("loraga.json", '{"format_version": "2"}', "version is '2'"),
    ],
)
def test_json_of_another_shape_is_refused(name, text, message, tmp_path):
    (adapter(tmp_path) / name).write_text(text)
    with pytest.raises(LoraGAError, match=message):
        Checkpoint.find(tmp_path)


def test_a_config_without_sizes_is_of_another_size():
    with pytest.raises(LoraGAError, match="another rank"):
        check_same_size({}, CONFIG, "run")


def test_keys_are_peft_s_and_scalings_follow_the_patterns(tmp_path):
    tensors = factors("embed", "lora_embedding_A", "lora_embedding_B") | factors(rank=8)
    found = Checkpoint.find(adapter(tmp_path, tensors, rank_pattern={"layer": 4}))
    assert {pair.key(side) for pair in found.pairs for side in "AB"} == set(found.entries)
    assert (found.scaling(found.pairs[0], "embed"), found.scaling(found.pairs[1], "layer", 2)) == (3, 1.5)
    assert found.base_fingerprint == {}


def test_other_files_beside_an_adapter_do_not_matter(tmp_path):
    for name in ("adapter_model.bin", DIFFUSERS_FILE, "checkpoint-7"):
        (tmp_path / name).write_text("left over")
    (tmp_path / "logs").mkdir()
    adapter(tmp_path / "checkpoint-2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = Checkpoint.find(adapter(tmp_path, when=2), latest=True)
    assert found.weights == tmp_path / "adapter_model.safetensors" and found.run_folder == tmp_path


def test_a_checkpoint_after_the_final_save_is_taken_only_to_resume(tmp_path):
    adapter(tmp_path), adapter(tmp_path / "checkpoint-2", when=2)
    for latest, folder in (False, tmp_path), (True, tmp_path / "checkpoint-2"):
        with pytest.warns(LoraGAWarning, match="a later one"):
            assert Checkpoint.find(tmp_path, latest=latest).folder == folder


def test_a_named_adapter_is_taken_if_it_is_alone_or_asked_for(tmp_path):
    adapter(tmp_path / "maths")
    found = Checkpoint.find(tmp_path, "other")
    assert (found.adapter, found.run_folder) == ("maths", tmp_path)
    code = adapter(tmp_path / "code")
    assert Checkpoint.find(tmp_path, "code").folder == code
    with pytest.raises(LoraGAError, match="pass one: code, maths"):
        Checkpoint.find(tmp_path)


@pytest.mark.parametrize("component", ["", "unet.", "transformer_ref."])
def test_diffusers_file_is_read_with_or_without_metadata(component, tmp_path):
    tensors = {}
    for path, rank in ("a", 2), ("b", 2), ("c", 4):
        tensors |= factors(component + path, "lora.down.weight", "lora.up.weight", rank)
    config = {f"{component}r": 2, f"{component}lora_alpha": 8, f"{component}rank_pattern": {"c": 4}}
    (step := tmp_path / "checkpoint-5").mkdir()
    for metadata, scalings in (None, [1, 1, 1]), ({"lora_adapter_metadata": json.dumps(config)}, [4, 4, 2]):
        save_file(tensors, step / DIFFUSERS_FILE, metadata)
        found = Checkpoint.find(tmp_path)
        assert [(pair.path, pair.a.width) for pair in found.pairs] == [("a", 5), ("b", 5), ("c", 5)]
        assert [found.scaling(pair, pair.path) for pair in found.pairs] == scalings


def test_metadata_may_name_any_part_of_a_pipeline(tmp_path):
    def find(*described):
        config = {f"{name}.{field}": 2 for name in described for field in ("r", "lora_alpha")}
        metadata = {"lora_adapter_metadata": json.dumps(config)}
        save_file(factors("unet.a") | factors("vae.b"), tmp_path / DIFFUSERS_FILE, metadata)
        return [(each.component, each.pairs[0].path) for each in Checkpoint.find_each(tmp_path)]

    assert find("unet", "vae") == [("unet", "a"), ("vae", "b")]
    with pytest.raises(LoraGAError, match="no rank"):
        find("unet")


def test_a_layer_called_transformer_is_not_a_pipeline_s_component(tmp_path):
    save_file(factors("transformer.a") | factors("head"), tmp_path / DIFFUSERS_FILE)
    assert [pair.path for pair in Checkpoint.find(tmp_path).pairs] == ["head", "transformer.a"]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (factors("unet.a") | factors("text_encoder.b"), "text_encoder, unet"),
        (factors(a="lora_down.weight", b="lora_up.weight"), "Convert it"),
    ],
)
def test_diffusers_files_that_are_not_one_model_s_adapter_are_refused(tensors, message, tmp_path):
    save_file(tensors, tmp_path / DIFFUSERS_FILE)
    with pytest.raises(LoraGAError, match=message):
        Checkpoint.find(tmp_path)


def test_inspect_describes_adapters_that_loraga_did_not_make(tmp_path):
    plain = loraga.inspect(adapter(tmp_path))
    assert all(part in plain for part in ("alpha / r", "not recorded", "loraga merge BASE ", "16 values"))
    config = {"base_model_name_or_path": "org/base", "use_rslora": True}
    named = loraga.inspect(adapter(tmp_path, factors() | {"score.weight": torch.ones(2)}, **config))
    assert all(part in named for part in ("rsLoRA", "model: org/base", "merge org/base ", "score.weight"))
    assert "Own alpha:  q=3" in loraga.inspect(adapter(tmp_path, alpha_pattern={"q": 3}))
    offset = loraga.inspect(adapter(tmp_path, init_lora_weights="pissa_niter_4"))
    assert "--initial" in offset and "loraga merge" not in offset


def test_a_file_is_not_taken_for_a_folder(tmp_path):
    (file := tmp_path / "file").touch(0o755)
    with pytest.raises(LoraGAError, match="is a file"):
        local_folder(file, [], [])
    for out, message in (file, "already holds"), (file / "below", "not a writable folder"):
        with pytest.raises(LoraGAError, match=message):
            check_vacant(out)


def test_a_folder_that_another_run_has_filled_is_left_as_it_is(tmp_path):
    with pytest.raises(LoraGAError, match="already holds"), new_folder(tmp_path) as partial:
        (partial / "config.json").write_text("ours")
        (tmp_path / "config.json").write_text("theirs")
    with pytest.raises(LoraGAError, match="already holds"), new_folder(tmp_path):
        pytest.fail("the work was begun")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_only_a_failure_to_write_is_called_one(tmp_path):
    with pytest.raises(LoraGAError, match=r"Could not write .*No such file"), writing(tmp_path):
        (tmp_path / "no/file").touch()
    with pytest.raises(RuntimeError, match="size of tensor"), writing(tmp_path):
        torch.ones(2).add(torch.ones(3))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_in_place_of_torch_s_message(tmp_path):
    with pytest.raises(LoraGAError, match="the disk is full"), writing(tmp_path):
        torch.save(torch.ones(10**5), "/dev/full")


def test_each_incomplete_step_is_named_as_it_is_skipped(tmp_path):
    steps = [adapter(tmp_path / f"checkpoint-{step}", when=step) for step in (1, 2, 3, 4)]
    (steps[2] / "trainer_state.json").unlink()
    (steps[3] / "adapter_model.safetensors").unlink()
    with pytest.warns(LoraGAWarning) as caught:
        assert Checkpoint.find(tmp_path).folder == steps[1]
    assert [str(each.message).partition(",")[0] for each in caught] == [
        f"Skipping {steps[i]}" for i in (3, 2)
    ]
    with pytest.raises(LoraGAError, match="is missing"):
        Checkpoint.find(steps[3])


def test_the_default_adapter_is_taken_from_among_several(tmp_path):
    adapter(adapter(tmp_path) / "maths")
    assert Checkpoint.find(tmp_path).folder == tmp_path


def test_a_record_comes_back_whole_and_must_match_its_config(tmp_path):
    record = Record(resized(CONFIG, 0.5), {"iters": 3}, {"layer": Sample.of((3, 5), [1, 2, 3])})
    record.write(adapter(tmp_path))
    found = Checkpoint.find(tmp_path)
    assert found.record == record and found.base_fingerprint == record.fingerprint
    assert "LoRA-GA, format 2" in loraga.inspect(tmp_path)
    with pytest.raises(LoraGAError, match="left over from another run"):
        Checkpoint.find(adapter(tmp_path, lora_alpha=7))
