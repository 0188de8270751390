"""What a save adds to memory, beside PEFT's `path_initial_model_for_weight_conversion`.

On the CPU the device is the host, so the figure is the whole save's, with the file's contents.
"""

import tempfile

from peft import get_peft_model

from benchmarks.contenders import loraga_init
from benchmarks.meters import MIB, in_new_process, peak_above_now
from benchmarks.workloads import Workload


def measure(workload: Workload, contender: str) -> tuple[float, float, float]:
    """In MiB: the save's peak, the trained adapter, and its largest layer."""
    with tempfile.TemporaryDirectory() as folder:
        options = {}
        if contender == "loraga":
            model = loraga_init(workload.load(), workload.batches()[:1], workload)()
        else:
            # The conversion is the same for every init that offsets the base, and this one is quick.
            model = get_peft_model(workload.load(), workload.lora(init_lora_weights="pissa_niter_1"))
            config = model.peft_config["default"]
            config.init_lora_weights = True
            model.save_pretrained(f"{folder}/initial")
            config.init_lora_weights = "pissa"
            options = {"path_initial_model_for_weight_conversion": f"{folder}/initial"}
        sizes = [parameter.nbytes / MIB for parameter in model.parameters() if parameter.requires_grad]
        peak = peak_above_now(lambda: model.save_pretrained(f"{folder}/run", **options), workload.device)
    return peak, sum(sizes), max(a + b for a, b in zip(sizes[::2], sizes[1::2], strict=True))


if __name__ == "__main__":
    print(workload := Workload.of(Workload.parser(__doc__).parse_args()))
    for contender in ("loraga", "peft"):
        peak, adapter, layer = in_new_process(measure, workload, contender)
        print(
            f"{contender:<8}adds {peak:.0f} MiB; the adapter is {adapter:.0f} MiB, one layer {layer:.1f} MiB"
        )
