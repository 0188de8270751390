import os

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

import pytest
import torch
from hypothesis import settings

from tests import tiny

torch.set_num_threads(1)  # the models are tiny, and the cores are better spent on more workers
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def batches():
    return tiny.batches()


@pytest.fixture
def run(tmp_path):
    """A briefly trained model, with its base in tmp_path/base and its adapter in tmp_path/run."""
    tiny.llama().save_pretrained(tmp_path / "base")
    model = tiny.train(tiny.initialised(), tiny.batches())
    model.save_pretrained(tmp_path / "run")
    return model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with its tokenizer."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny.llama(vocab_size=260).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
