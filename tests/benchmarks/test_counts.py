from benchmarks.counts import count_all
from benchmarks.workloads import llama_7b


def test_no_batch_waits_for_the_device_or_factorises_more_in_a_deeper_model():
    shallow, deep = (count_all(llama_7b(blocks, 1024)) for blocks in (1, 2))
    for label in set(deep) - {"LoRA step"}:
        assert deep[label]["calls"] > shallow[label]["calls"], label
        assert deep[label]["factorisations"] == shallow[label]["factorisations"] > 0, label
        assert deep[label]["waits"] == 0, label
        if label.startswith("lora-ga"):
            assert deep[label]["solves"] == shallow[label]["solves"], label
