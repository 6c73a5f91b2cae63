"""Reads converted graphs back as the tensors of their model's own modules, under the names of its checkpoints."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from pt2e_quant.graph import ops
from pt2e_quant.graph.constants import evaluate
from pt2e_quant.graph.nodes import all_nodes, attribute, layer_name, notes, op_of, operand
from pt2e_quant.hf.compressed import schemes
from pt2e_quant.hf.compressed.schemes import OWN_FORMAT, STATE_IT, Scheme, refusal
from pt2e_quant.layers.kind import Kind
from pt2e_quant.layers.kinds.embedding import Embedding
from pt2e_quant.layers.kinds.experts import Experts
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.numerics import affine
from pt2e_quant.qdq.read import Quantized, dequantized


def is_split_in_checkpoints(model: PreTrainedModel, stack: str) -> bool:
    """Say whether a stack of experts is saved as a linear layer for each, which is all that the format knows."""
    saved = revert_weight_conversion(model, {stack: torch.empty(model.get_parameter(stack).shape, device="meta")})
    return all(name.endswith(".weight") and each.dim() == 2 for name, each in saved.items())


class Checkpoint:
    """`skeleton` is the float model, without weights. Its head and its tables are written as floats if they can be."""

    def __init__(self, skeleton: Any, dtype: torch.dtype) -> None:
        self._skeleton, self._dtype, self._shapes = skeleton, dtype, skeleton.state_dict()
        self._modules = dict(skeleton.named_modules(remove_duplicate=False))
        self.floats: dict[str, Tensor] = {}  # by the model's names
        self.schemes: dict[str, Scheme] = {}  # of the quantized weights, by the same
        self.layers: dict[str, list[str]] = {}  # the linear layers that each of those is saved as
        self.quantized: dict[str, Tensor] = {}  # by the names in the file

    def add_floats(self, tensors: Mapping[str, Tensor]) -> None:
        """Take those that belong in a checkpoint. Each gets the checkpoint's dtype, unless that would round it."""
        for name, tensor in tensors.items():
            if name in self._shapes:
                narrow = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
                _put(self.floats, name, narrow if torch.equal(narrow.to(tensor.dtype), tensor) else tensor)

    def add_graph(self, graph: GraphModule) -> None:
        nodes = list(all_nodes(graph))
        read = {edge for layer in filter(None, map(Kind.of, nodes)) for edge in self._add_layer(layer)}
        for node in nodes:
            others = [user for user in node.users if (node, user) not in read]
            if node.op == "get_attr" and others and isinstance(tensor := attribute(node), Tensor):
                self.add_floats({str(node.target): tensor})
            elif notes(node).get("rescales"):
                raise refusal(layer_name(node), "a rescaled input that no norm or layer before it absorbs", STATE_IT)
            elif (codes := dequantized(node)) is not None:
                # Codes that only move are rounded again, to the same values, by the layer that they move to.
                for user in (each for each in others if op_of(each) not in ops.MOVEMENT):
                    raise refusal(layer_name(user), f"{codes.encoding} values outside a linear layer", STATE_IT)

    def _add_layer(self, layer: Kind) -> Iterable[tuple[Node, Node]]:
        """Return the edges whose tensors it has taken."""
        node, path = layer.node, layer_name(layer.node)
        if not layer.weights or (
            (codes := dequantized(weight := layer.weights[0])) is None and weight.op != "get_attr"
        ):
            return ()
        module, factor = self._modules.get(path), notes(node).get("folded_factor", 1.0)
        is_linear = isinstance(module, nn.Linear) and isinstance(layer, Linear)
        is_own = is_linear or (isinstance(module, nn.Embedding) and isinstance(layer, Embedding))
        if codes is None and not is_own:
            return ()
        if not factor and is_own:
            raise refusal(path, "a shift or a scale for each channel that was folded into a layer", OWN_FORMAT)
        name = f"{path}.weight" if is_own else str(codes and notes(codes.codes).get("source"))
        inputs = dequantized(operand(node)) if isinstance(layer, Linear | Experts) else None
        if codes is None:
            if inputs is not None:
                schemes.scheme_of(path, None, inputs.encoding, self._shapes[name].shape)
            self.add_floats({name: evaluate(weight) if factor == 1 else evaluate(weight) / factor})
        elif isinstance(layer, Embedding) or (module is self._skeleton.get_output_embeddings() and inputs is None):
            _put(self.floats, name, _dequantized(codes, factor, self._dtype))
        elif is_linear or (isinstance(layer, Experts) and is_split_in_checkpoints(self._skeleton, name)):
            self._add_quantized(name, codes, inputs, factor)
        else:
            owner = name.rpartition(".")[0] if name in self._shapes else path
            remedy = schemes.in_float(owner)
            raise refusal(owner, f"a quantized {type(self._modules.get(owner)).__name__}", remedy)
        edges = [(weight, node), *([(operand(node), node)] if inputs else [])]
        if is_linear and layer.bias is not None and layer.bias.op == "get_attr":
            if f"{path}.bias" not in self._shapes:
                raise refusal(path, "a bias that a recovery method added", STATE_IT)
            self.add_floats({f"{path}.bias": evaluate(layer.bias) / factor})
            edges.append((layer.bias, node))
        return edges

    def _add_quantized(self, name: str, weight: Quantized, inputs: Quantized | None, factor: float) -> None:
        path, shape, format = name.removesuffix(".weight"), self._shapes[name].shape, weight.format
        scale, zero_point = weight.qparams
        if zero_point.is_floating_point() or weight.codes.op != "get_attr":
            raise refusal(path, "zero points that are no integers", "Leave out the method that fits them, such as HQQ.")
        zero_point = schemes.signed(zero_point, format)
        # One scheme serves many layers, so a static input's must not depend on whether its zero point happens to be 0.
        taken = inputs.encoding._replace(symmetric=inputs.dynamic and inputs.symmetric) if inputs else None
        scheme = schemes.scheme_of(path, weight.encoding._replace(symmetric=not zero_point.any()), taken, shape)
        if self.schemes.setdefault(name, scheme) != scheme:
            raise refusal(path, _TWO_VALUES, OWN_FORMAT)
        scale = scale.float() / factor
        short = scale.to(self._dtype)
        parts = (
            schemes.signed(weight.int_repr(), format),
            short if torch.equal(short.float(), scale) else scale,
            zero_point,
        )
        codes, scales, zero_points = (
            revert_weight_conversion(self._skeleton, {name: each.unflatten(0, (*shape[:-2], -1))}) for each in parts
        )
        self.layers[name] = [each.removesuffix(".weight") for each in codes]
        for layer, key in zip(self.layers[name], codes, strict=True):
            tensors = schemes.weight_tensors(scheme, codes[key], scales[key], zero_points[key])
            if inputs is not None and not inputs.dynamic:
                tensors |= schemes.input_tensors(scheme, inputs.qparams, inputs.format)
            for suffix, tensor in tensors.items():
                _put(self.quantized, f"{layer}.{suffix}", tensor)


_TWO_VALUES = "a module that is called twice with different weights or scales"


def _put(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    known = tensors.setdefault(name, tensor := tensor.detach().cpu().contiguous())
    if known is not tensor and not torch.equal(known.double(), tensor.double()):
        raise refusal(name.rpartition(".")[0], _TWO_VALUES, OWN_FORMAT)


def _dequantized(weight: Quantized, factor: float, dtype: torch.dtype) -> Tensor:
    return affine.dequantize(weight.int_repr(), weight.qparams, weight.format, weight.block).div_(factor).to(dtype)
