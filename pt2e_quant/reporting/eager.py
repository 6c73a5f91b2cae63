"""The layers of an eager model with QTensor weights. It has no graph, so they are read from its state."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from pt2e_quant.algorithms.statistics.noise import Noise
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch, calls
from pt2e_quant.layers import Reason
from pt2e_quant.layers.records import Layer
from pt2e_quant.numerics import blocks
from pt2e_quant.qtensor import QTensor, gemm
from pt2e_quant.qtensor.creation import named_weights, writes_to_its_table
from pt2e_quant.qtensor.finding import copy_sharing_parameters, find_routers
from pt2e_quant.qtensor.rounding import input_encoding
from pt2e_quant.qtensor.tensor import stored
from pt2e_quant.specs import Encoding

_TABLES = (nn.Embedding, nn.EmbeddingBag)


def has_quantized_weights(model: object) -> bool:
    is_eager = isinstance(model, nn.Module) and not isinstance(model, GraphModule)
    return is_eager and any(isinstance(weight, QTensor) for weight in named_weights(model).values())  # type: ignore[arg-type]


def describe(
    model: nn.Module, reference: Any, batches: Iterable[Batch] | None
) -> tuple[tuple[Layer, ...], float | None]:
    """Return the layers and, given the float model and batches, the SQNR of the outputs."""
    layers: list[Layer] = []
    owners: dict[Tensor, str] = {}
    modules: dict[str, nn.Module] = {}
    seen = set()
    routers = find_routers(model, (x for x in model.parameters() if isinstance(x, QTensor)))
    for path, weight in named_weights(model).items():
        module, name = model.get_submodule(path.rpartition(".")[0]), path.removesuffix(".weight")
        if (module, id(weight)) in seen:  # a module with two names
            continue
        seen.add((module, id(weight)))
        layer, owner = _describe(name, module, weight), owners.setdefault(weight, name)
        if id(weight) in routers and not isinstance(weight, QTensor):
            layer = replace(layer, reason=Reason.ROUTER.value)
        layers.append(layer if owner == name else replace(layer, bytes=0, remark=f"tied to {owner}"))
        modules[name] = module
    if batches is None:
        return tuple(layers), None
    own, accumulated, overall = _measure(model, reference, batches, [n for n in modules if _is_leaf(modules[n])])
    measured = (
        replace(each, own_sqnr=own.get(each.name), accumulated_sqnr=accumulated.get(each.name)) for each in layers
    )
    return tuple(measured), overall


def _describe(name: str, module: nn.Module, weight: Tensor) -> Layer:
    """Without an example, the multiply-adds are those of using each weight once."""
    is_table, dtype = isinstance(module, _TABLES), str(weight.dtype).removeprefix("torch.")
    op = "embedding" if is_table else "linear" if isinstance(module, nn.Linear) else type(module).__name__
    layer = Layer(name, op, dtype, "" if is_table else dtype, weight.nbytes, 0 if is_table else weight.numel(), False)
    if not isinstance(weight, QTensor):
        return replace(layer, reason=_reason_for(module))
    parts, description = stored(weight)
    block = (description.of_matrix if description.is_stack else description).block
    encoding = Encoding(weight.format, blocks.as_block(block), not weight.q_zero_point().any(), False)
    if is_table:
        return replace(layer, weights=str(encoding), kernel="a lookup of codes")
    kernel, in_integers = gemm.kernel_for(parts, description)
    if inputs := input_encoding(description):
        layer = replace(layer, activations=str(inputs))
    reason = None if kernel else Reason.NOT_LOWERED.value
    return replace(layer, weights=str(encoding), kernel=kernel, in_integers=in_integers, reason=reason)


def _reason_for(module: nn.Module) -> str:
    if writes_to_its_table(module):
        return Reason.CHANGES.value
    return (Reason.EXCLUDED if isinstance(module, nn.Embedding) else Reason.NEEDS_EXPORT).value


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


@torch.no_grad()
def _measure(
    model: nn.Module, reference: Any, batches: Iterable[Batch], names: list[str]
) -> tuple[dict[str, float], dict[str, float], float]:
    """Hooks go on copies, which also keep a run from changing the buffers of the user's models."""
    if not isinstance(reference, nn.Module) or not named_weights(model).keys() <= named_weights(reference).keys():
        raise QuantizationError("The reference has other weights. Pass the float model that was quantized.")
    floats, quantized = copy_sharing_parameters(reference, {}), copy_sharing_parameters(model, {})
    expected: dict[str, list[Tensor]] = defaultdict(list)
    own: dict[str, Noise] = defaultdict(Noise)
    accumulated: dict[str, Noise] = defaultdict(Noise)

    def keep(name: str, twin: nn.Module, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            expected[name].append(output.clone())
            own[name].add(twin.forward(*args, **kwargs), output)

    def compare(name: str, _: nn.Module, args: Any, output: Any) -> None:
        if expected[name]:
            accumulated[name].add(output, expected[name].pop(0))

    modules, twins = dict(floats.named_modules()), dict(quantized.named_modules())
    for name in names:
        if (path := "" if name == "weight" else name) in twins:
            modules[path].register_forward_hook(partial(keep, name, twins[path]), with_kwargs=True)
            twins[path].register_forward_hook(partial(compare, name))
    overall = Noise()
    for call in calls(batches, "Measuring"):
        expected.clear()
        wanted = call.on(floats)
        overall.add_outputs(call.on(quantized), wanted)
    return {k: v.sqnr for k, v in own.items()}, {k: v.sqnr for k, v in accumulated.items()}, overall.sqnr
