"""Random sequences of PEFT's public operations, on our model and on a stock twin with the same update."""

import copy
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from peft import PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer

from tests import oracle, tiny

TARGETS = ["q_proj", "down_proj"]
unmerged = precondition(lambda self: not self.merged)


def base():
    return tiny.llama(num_hidden_layers=1)


def lora_layers(model):
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


class Twins(RuleBasedStateMachine):
    def __init__(self, start, folder):
        super().__init__()
        self.start, self.folder = folder, Path(tempfile.mkdtemp(dir=folder))
        self.models, self.merged = [copy.deepcopy(start), oracle.stock_load(base(), folder / "run")], False

    def teardown(self):
        shutil.rmtree(self.folder)

    def both(self, operation):
        results = []
        for model in self.models:
            torch.manual_seed(0)
            results.append(operation(model))
        return results

    @property
    def names(self):
        return sorted(self.models[1].peft_config)

    @invariant()
    def agree(self):
        oracle.assert_close(*self.both(lambda model: tiny.logits(model.eval())), 1e-4)

    @rule()
    def disable(self):
        def without(model):
            with model.disable_adapter():
                return tiny.logits(model)

        oracle.assert_close(*self.both(without), 1e-4)
        self.merged = False

    @rule()
    def merge_or_unmerge(self):
        self.both(lambda model: model.unmerge_adapter() if self.merged else model.merge_adapter())
        self.merged = not self.merged

    @rule(merge=st.booleans())
    def unload_a_copy(self, merge):
        copies = self.both(copy.deepcopy)
        oracle.assert_close(
            *((m.merge_and_unload() if merge else m.unload()).state_dict() for m in copies), 1e-5
        )

    @rule(how=st.sampled_from([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]))
    def carry_on_with_a_copy(self, how):
        self.models = self.both(how)

    @unmerged
    @rule(name=st.sampled_from(["second", "third"]), source=st.sampled_from(["run", "other"]))
    def load_another(self, name, source):
        if name not in self.names:
            self.both(lambda model: model.load_adapter(self.start / source, name))

    @unmerged
    @rule(data=st.data())
    def switch(self, data):
        name = data.draw(st.sampled_from(self.names))
        self.both(lambda model: model.set_adapter(name))

    @precondition(lambda self: len(self.names) > 1 and not self.merged)
    @rule(data=st.data())
    def delete(self, data):
        name = data.draw(st.sampled_from(self.names))
        self.both(lambda model: model.set_adapter(next(other for other in self.names if other != name)))
        self.both(lambda model: model.delete_adapter(name))

    @precondition(lambda self: "mix" not in self.names and not self.merged)
    @rule(kind=st.sampled_from(["cat", "linear", "ties"]))
    def combine(self, kind):
        names = self.names[: 2 if kind == "cat" else 1]
        options = {"combination_type": kind, "density": 1}
        self.both(lambda model: model.add_weighted_adapter(names, [0.7] * len(names), "mix", **options))
        self.both(lambda model: model.set_adapter("mix"))

    @unmerged
    @rule()
    def rescale(self):
        def halved(model):
            with rescale_adapter_scale(model, 0.5):
                return tiny.logits(model)

        oracle.assert_close(*self.both(halved), 1e-4)

    @unmerged
    @rule(scale=st.sampled_from([0.5, 1]))
    def set_scale(self, scale):
        self.both(lambda model: [layer.set_scale("default", scale) for layer in lora_layers(model)])
        self.agree()
        self.both(lambda model: [layer.set_scale("default", 1) for layer in lora_layers(model)])

    @unmerged
    @rule()
    def mix_in_a_batch(self):
        names = ["__base__", self.names[0]]
        oracle.assert_close(*self.both(lambda model: tiny.logits(model, adapter_names=names)), 1e-4)

    @rule()
    def read_the_updates(self):
        name = self.names[0]
        oracle.assert_close(*self.both(lambda m: [layer.get_delta_weight(name) for layer in lora_layers(m)]))

    @unmerged
    @rule(route=st.sampled_from(["plain", "state dict", "parameters"]))
    def save_and_load_with_stock_peft(self, route):
        model, name = self.models[0], self.models[0].active_adapter
        states = {"state dict": model.state_dict(), "parameters": dict(model.named_parameters())}
        model.save_pretrained(self.folder, selected_adapters=[name], state_dict=states.get(route))
        loaded = oracle.stock_load(base(), self.folder if name == "default" else self.folder / name)
        oracle.assert_close(tiny.logits(loaded), tiny.logits(self.models[1]), 1e-4)

    @unmerged
    @rule(whole=st.booleans())
    def reload_its_own_state(self, whole):
        name = self.names[0]
        for model in self.models:
            if whole:
                model.load_state_dict(copy.deepcopy(model.state_dict()))
            else:
                set_peft_model_state_dict(model, get_peft_model_state_dict(model, adapter_name=name), name)

    @unmerged
    @rule()
    def wipe_and_refill_the_state_dict(self):
        for model in self.models:
            kept = copy.deepcopy(model.state_dict())
            for tensor in model.state_dict().values():
                tensor.zero_()
            assert not any(parameter.any() for parameter in model.parameters())
            for key, tensor in model.state_dict().items():
                tensor.data.copy_(kept[key])

    @precondition(lambda self: self.names == ["default"] and not self.merged)
    @rule(source=st.sampled_from([None, "run", "other"]))
    def wrap_the_base_again(self, source):
        def again(model):
            if source is None:
                return get_peft_model(model.get_base_model(), tiny.lora(target_modules=TARGETS))
            return PeftModel.from_pretrained(model.get_base_model(), self.start / source)

        earlier, self.models = self.models, self.both(again)
        oracle.assert_close(*(tiny.logits(model.eval()) for model in earlier), 1e-4)

    @precondition(lambda self: "default" in self.names and not self.merged)
    @rule()
    def train_ours_and_hand_the_twin_its_state(self):
        model, twin = self.models
        if model.active_adapter == "default":
            model.set_adapter("default")  # an adapter that was loaded for inference is frozen
            tiny.train(model, tiny.batches(1))
            set_peft_model_state_dict(twin, get_peft_model_state_dict(model))
            self.agree()
            model.save_pretrained(self.folder)
            twin.load_adapter(self.folder, "default")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"offset": "weights"}, {"recipe": "whitened"}], ids=str)
def test_any_sequence_of_operations_agrees_with_stock_peft(options, batches, tmp_path):
    start = tiny.train(tiny.initialised(base(), config=tiny.lora(target_modules=TARGETS), **options), batches)
    start.save_pretrained(tmp_path / "run")
    torch.manual_seed(0)
    other = tiny.lora(target_modules=TARGETS, init_lora_weights=False, lora_alpha=0.2)
    get_peft_model(base(), other).save_pretrained(tmp_path / "other")
    limits = settings(max_examples=20, stateful_step_count=12, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(lambda: Twins(start, tmp_path), settings=limits)
