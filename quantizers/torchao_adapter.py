"""Runs a quantizer that was written for torchao, with its own observers. torchao itself is never imported here."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant import specs
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import all_nodes, attribute, describe
from pt2e_quant.observers.given import ForeignObserver

_ENCODING_FIELDS = ("dtype", "quant_min", "quant_max", "qscheme", "ch_axis", "is_dynamic")


def adapt(quantizer: Any) -> Quantizer:
    """Return a quantizer of ours as it is, and wrap one of torchao's."""
    if isinstance(quantizer, Quantizer):
        return quantizer
    if isinstance(quantizer, type) or not all(hasattr(quantizer, name) for name in ("annotate", "validate")):
        raise QuantizationError(f"Expected a quantizer, such as X86Quantizer(), but got {quantizer!r}.")
    return TorchaoQuantizer(quantizer)


class TorchaoQuantizer(Quantizer):
    """The wrapped quantizer sees its own annotations until it has validated them. Then they become ours."""

    _keeps = frozenset({torch.ops.aten.conv1d.padding, torch.ops.aten.mean.dim})  # ExecuTorch expects them

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __str__(self) -> str:
        return type(self.wrapped).__name__

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        model = self.wrapped.transform_for_annotation(model)
        for node in all_nodes(model):
            if node.op == "get_attr" and "val" not in node.meta and isinstance(tensor := attribute(node), torch.Tensor):
                node.meta["val"] = Builder(next(iter(node.users), node)).fake_like(tensor)
        return model

    def annotate(self, model: GraphModule) -> None:
        self.wrapped.annotate(model)

    def validate(self, model: GraphModule) -> None:
        self.wrapped.validate(model)
        for node in all_nodes(model):
            if (annotation := node.meta.get(specs.ANNOTATION)) is not None:
                inputs = {source: _translate(spec, node) for source, spec in (annotation.input_qspec_map or {}).items()}
                output = _translate(annotation.output_qspec, node)
                node.meta[specs.ANNOTATION] = specs.QuantizationAnnotation(
                    inputs, output, annotation.allow_implicit_sharing
                )

    def adjust_observers(self, model: GraphModule, names: dict[specs.Site, str]) -> None:
        ours: dict[specs.Site, Any] = {site: model.get_submodule(name) for site, name in names.items()}
        theirs = {site: observer.wrapped for site, observer in ours.items() if isinstance(observer, ForeignObserver)}
        adjusted = dict(theirs)
        if callback := getattr(self.wrapped, "prepare_obs_or_fq_callback", None):
            callback(model, adjusted)
        build = Builder(model.graph.output_node())
        renamed: dict[Any, str] = {}
        for site, observer in adjusted.items():
            if site in ours and observer is not theirs.get(site):
                if observer not in renamed:
                    known = next((names[other] for other in theirs if theirs[other] is observer), None)
                    renamed[observer] = known or build.attach(
                        ForeignObserver(ours[site].encoding, observer), names[site]
                    )
                names[site] = renamed[observer]


def _translate(spec: Any, node: Node) -> specs.Spec | None:
    if spec is None or isinstance(spec, specs.EncodedSpec | specs.SharedQuantizationSpec):
        return spec
    if hasattr(spec, "edge_or_node"):
        return specs.SharedQuantizationSpec(spec.edge_or_node)
    if spec.dtype in (torch.float32, None):  # torchao's way to say that a tensor stays as it is
        return None
    if spec.dtype.is_floating_point and spec.dtype.itemsize > 1:
        raise QuantizationError(f"The spec on {describe(node)} casts to {spec.dtype}. Cast the model itself instead.")
    encoding = {name: getattr(spec, name, None) for name in _ENCODING_FIELDS}
    if encoding["qscheme"] is None:
        encoding["ch_axis"] = None
    encoding["is_dynamic"] = bool(encoding["is_dynamic"])
    if hasattr(spec, "derive_qparams_fn"):
        return specs.DerivedQuantizationSpec(None, spec.derived_from, spec.derive_qparams_fn, **encoding)
    if hasattr(spec, "scale"):
        return specs.FixedQParamsQuantizationSpec(None, spec.scale, spec.zero_point, **encoding)
    return specs.QuantizationSpec(observer=spec.observer_or_fake_quant_ctr, **encoding)
