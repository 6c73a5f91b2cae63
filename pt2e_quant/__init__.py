"""Quantizes torch.export graphs, and runs them on exact, fast integer kernels."""

from pt2e_quant import algorithms, moved, patterns  # noqa: F401 - importing `moved` keeps old paths
from pt2e_quant.algorithms.calibration import calibrate
from pt2e_quant.api import convert_pt2e, lower, prepare_pt2e, prepare_qat_pt2e, quantize
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.ranks import this_rank_only
from pt2e_quant.blockwise.parts import quantize_submodules
from pt2e_quant.conformance import check_quantizer
from pt2e_quant.export.aoti import export_aoti, load_aoti
from pt2e_quant.export.executorch import export_executorch
from pt2e_quant.export.onnx import export_onnx
from pt2e_quant.flow.lower import Backend, Rule
from pt2e_quant.flow.quantizer import ComposableQuantizer, Quantizer
from pt2e_quant.numerics.packing import pack, unpack
from pt2e_quant.observers import (
    HistogramObserver,
    MinMaxObserver,
    Observer,
    PercentileObserver,
    PerChannelMinMaxObserver,
)
from pt2e_quant.qtensor import QTensor, dequantize_weights, implements, quantize_tensor, quantize_weights
from pt2e_quant.quantizers.recipe import Recipe
from pt2e_quant.reporting import report
from pt2e_quant.reporting.profiling import profile
from pt2e_quant.specs import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    SharedQuantizationSpec,
    product_of_scales,
)
from pt2e_quant.specs.presets import QuantizationConfig, preset
from pt2e_quant.storage import load, save
from pt2e_quant.training.fp8 import prepare_fp8_training
from pt2e_quant.training.qat.inference_graph import freeze
from pt2e_quant.training.sparsity import prepare_sparse_training, prune_2_4
from pt2e_quant.tuning import tune
from pt2e_quant.tuning.allocation import allocate_bits

__all__ = [
    "Backend",
    "ComposableQuantizer",
    "DerivedQuantizationSpec",
    "FixedQParamsQuantizationSpec",
    "HistogramObserver",
    "MinMaxObserver",
    "Observer",
    "PerChannelMinMaxObserver",
    "PercentileObserver",
    "QTensor",
    "QuantizationAnnotation",
    "QuantizationConfig",
    "QuantizationError",
    "QuantizationSpec",
    "Quantizer",
    "Recipe",
    "Rule",
    "SharedQuantizationSpec",
    "algorithms",
    "allocate_bits",
    "calibrate",
    "check_quantizer",
    "convert_pt2e",
    "dequantize_weights",
    "export_aoti",
    "export_executorch",
    "export_onnx",
    "freeze",
    "implements",
    "load",
    "load_aoti",
    "lower",
    "pack",
    "patterns",
    "prepare_fp8_training",
    "prepare_pt2e",
    "prepare_qat_pt2e",
    "prepare_sparse_training",
    "preset",
    "product_of_scales",
    "profile",
    "prune_2_4",
    "quantize",
    "quantize_submodules",
    "quantize_tensor",
    "quantize_weights",
    "report",
    "save",
    "this_rank_only",
    "tune",
    "unpack",
]
