"""A head that is already trained, which the init tells from a new one by the data alone."""

import copy

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification

import loraga
from tests import tiny
from tests.optim.test_descent import terrain
from tests.optim.test_head import config, labelled, peaks
from tests.recipes.test_whitened import WHITENED


@pytest.fixture(scope="module")
def fine_tuned():
    torch.manual_seed(0)
    model = tiny.built(BertForSequenceClassification, BertConfig(**tiny.SIZES | {"hidden_size": 256}))
    return tiny.train_with(model, labelled(40, classes=2), torch.optim.Adam(model.parameters(), 5e-4))


def initialised(base, **changes):
    """The loss goes mostly past the head, so the floor applies. A constant lifts the descent's bound."""

    def loss(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.hidden_states[-1][..., 0].mean() + 1e-6 * output.loss + 1000

    lora = config(lora_alpha=1024, **changes)
    return tiny.initialised(copy.deepcopy(base), labelled(classes=2, rows=16), lora, loss_fn=loss, **WHITENED)


def warm_up(model):
    return max(range(40), key=loraga.create_optimizer(model, 40)[1].lr_lambdas[0])


def test_the_factors_get_at_least_twice_their_usual_rate_and_the_usual_warm_up(fine_tuned, tmp_path):
    initialised(fine_tuned).save_pretrained(tmp_path)
    behind, without = (
        loraga.resume(copy.deepcopy(fine_tuned), tmp_path),
        initialised(fine_tuned, task_type=None),
    )
    ours, usual = (peaks(loraga.create_optimizer(model, 40)[0])[0] for model in (behind, without))
    assert ours == pytest.approx(2 * usual)
    assert warm_up(behind) == warm_up(without) == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_new_head_on_a_fine_tuned_model_is_new(fine_tuned, seed):
    base = copy.deepcopy(fine_tuned)
    torch.manual_seed(seed)
    base.classifier.reset_parameters()
    model = initialised(base)
    assert terrain(model).head_alignment == pytest.approx(1, abs=0.5)
    assert warm_up(model) == 12
