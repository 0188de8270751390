"""The oracle for a quantised model. It needs no torchao, so that the GPU tests run without it."""

import bitsandbytes as bnb

from tests import tiny


def dequantised(model):
    """A full-precision model with the weights that the quantised one computes with."""
    plain = tiny.llama()
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            weight = module.weight
            if isinstance(module, bnb.nn.Linear4bit):
                values = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
            elif isinstance(module, bnb.nn.Linear8bitLt):
                values = weight.data * weight.SCB[:, None] / 127
            else:
                values = weight.dequantize()
            plain.get_submodule(name).weight.data = values.float()
    return plain
