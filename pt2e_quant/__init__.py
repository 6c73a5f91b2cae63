"""Quantizes torch.export graphs, and runs them on exact, fast integer kernels."""

from pt2e_quant import patterns
from pt2e_quant.api import lower, prepare_pt2e, quantize
from pt2e_quant.backend import Backend, Rule
from pt2e_quant.calibration import calibrate
from pt2e_quant.config import QuantizationConfig, preset
from pt2e_quant.convert import convert_pt2e
from pt2e_quant.errors import QuantizationError
from pt2e_quant.export.aoti import export_aoti, load_aoti
from pt2e_quant.observers import (
    HistogramObserver,
    MinMaxObserver,
    Observer,
    PercentileObserver,
    PerChannelMinMaxObserver,
)
from pt2e_quant.quantizer import ComposableQuantizer, Quantizer
from pt2e_quant.specs import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    SharedQuantizationSpec,
    product_of_scales,
)
