"""Keeps the paths of released modules that have moved. Pickles name them, and programs may import them."""

import importlib
import sys

from pt2e_quant.training.qat.inference_graph import InferenceGraph

_MOVED = {
    "backend": "flow.lower",
    "batches": "flow.batches",
    "calibration": "algorithms.calibration",
    "config": "specs.presets",
    "convert": "api",
    "errors": "base.errors",
    "quantizer": "flow.quantizer",
    "recipe": "quantizers.recipe",
    "records": "layers.records",
    "selection": "specs.selection",
    "torch_internals": "base.torch_internals",
    "training.qat.blueprint": "training.qat.inference_graph",
}

for _old, _new in _MOVED.items():
    sys.modules[f"pt2e_quant.{_old}"] = _module = importlib.import_module(f"pt2e_quant.{_new}")
    _parent, _, _name = f"pt2e_quant.{_old}".rpartition(".")
    setattr(sys.modules[_parent], _name, _module)
vars(sys.modules["pt2e_quant.training.qat.blueprint"])["Blueprint"] = InferenceGraph
