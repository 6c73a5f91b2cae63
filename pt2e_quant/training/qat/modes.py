"""Puts an exported graph in eval mode, whichever it was in, and lets the finished one switch between the two."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import OpOverload
from pt2e_quant.flow.normalize import inference
from pt2e_quant.graph import ops
from pt2e_quant.graph.modules import written_buffers
from pt2e_quant.graph.nodes import (
    arguments,
    attribute,
    describe,
    layer_name,
    module_stack,
    op_name,
    op_of,
    set_argument,
)
from pt2e_quant.layers.kinds.recurrent import Recurrent

aten = torch.ops.aten

MODE = "training_mode"  # the name of the submodule
RUNNING = "pt2e_quant_running"  # in a BatchNorm's meta
_IN_TRAINING = "pt2e_quant_in_training"  # in a node's meta: an argument's name, and its value in training

_IN_PLACE_DROPOUTS = {aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_, aten.feature_alpha_dropout_}
_FLAGS = {
    **dict.fromkeys((*inference.DROPOUTS, *_IN_PLACE_DROPOUTS, *Recurrent.ops), "train"),
    **dict.fromkeys((aten.batch_norm, aten.rrelu, aten.rrelu_), "training"),
    aten.instance_norm: "use_input_stats",
}
_NORMS = (aten.batch_norm, aten.instance_norm)


class Mode(nn.Module):
    """Tells the graph which mode it is in. `frozen` holds the two switches of `freeze`, so that checkpoints do."""

    frozen: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("frozen", torch.zeros(2, dtype=torch.uint8, device=device))
        self.statistics_frozen = False

    def forward(self) -> tuple[bool, bool]:
        """Say whether the model trains, and whether it normalizes with each batch's own statistics."""
        return self.training, self.training and not self.statistics_frozen


class Running(NamedTuple):
    """The names of a BatchNorm's buffers. Without a momentum, they are averages over all batches."""

    mean: str
    variance: str
    counter: str | None
    momentum: float | None


def exported_mode(model: GraphModule) -> bool | None:
    """Say whether a model was exported in training mode, or return None if no op tells."""
    flags = [_flag(node) for node in model.graph.nodes if _has_mode(node) or op_of(node) in ops.ATTENTION]
    return True if any(flags) else False if any(map(_has_mode, model.graph.nodes)) else None


def remove_batch_counts(model: GraphModule) -> None:
    """BatchNorm counts its batches in an op of its own, which would run in eval mode too."""
    for node in model.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        counter = node.args[0]
        if counter.op == "get_attr" and str(counter.target).endswith("num_batches_tracked") and not node.users:
            model.graph.erase_node(node)


def switch_to_eval(model: GraphModule, state: dict[str, Tensor]) -> None:
    """Note on each op how it differs in training. `state` has the model's tensors, including those that no op reads."""
    for node in model.graph.nodes:
        if op_of(node) in ops.ATTENTION and _flag(node):
            node.meta[_IN_TRAINING] = ("dropout_p", arguments(node)["dropout_p"])
            set_argument(node, "dropout_p", 0.0)
        elif _has_mode(node):
            if op_of(node) is not aten.batch_norm:
                node.meta[_IN_TRAINING] = (_FLAGS[op_of(node)], True)
            elif running := _running(node, state):
                node.meta[RUNNING] = running
            set_argument(node, _FLAGS[op_of(node)], False)
        elif isinstance(node.target, OpOverload) and inference.trains(node):
            raise QuantizationError(
                f"{describe(node)} runs {op_name(node)}, which cannot leave training mode. Pass the program as "
                "torch.export.export returns it, before run_decompositions."
            )


def follow_mode(node: Node, training: Node, batch_statistics: Node) -> None:
    """Make an op that `switch_to_eval` changed read the mode on each call."""
    if _IN_TRAINING in node.meta:
        name, in_training = node.meta[_IN_TRAINING]
        switch = batch_statistics if op_of(node) in _NORMS else training
        if in_training is not True:
            with node.graph.inserting_before(node):
                switch = node.graph.call_function(choose, (switch, in_training, 0.0))
        set_argument(node, name, switch)


def choose(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def warn_of_losses(model: GraphModule, in_training: bool | None, module_names: list[str]) -> None:
    """Say what export has left out of the graph, or made permanent. `module_names` has those without an op too."""
    if in_training:
        random = [layer_name(node) for node in model.graph.nodes if _is_random(node)]
        remedy = "If that is only for training, export the model in eval mode."
        _warn("Random numbers are drawn in eval mode too, and after conversion, in", random, remedy)
        _warn("Eval mode too, and the converted model, will write to", written_buffers(model), remedy)
        return
    remedy = "If there is any, call model.train() before exporting, and do not run_decompositions."
    attention = [layer_name(node) for node in model.graph.nodes if _may_have_lost_dropout(node)]
    _warn("An export in eval mode keeps no trace of dropout in", attention, remedy)
    if in_training is False:
        depth = [name for name in module_names if name.rpartition(".")[2].startswith(("drop_path", "stochastic_depth"))]
        _warn("An export in eval mode keeps no trace of stochastic depth in", depth, remedy)


def _has_mode(node: Node) -> bool:
    """A norm without running statistics does the same in both modes."""
    return op_of(node) in _FLAGS and (op_of(node) not in _NORMS or arguments(node)["running_mean"] is not None)


def _flag(node: Node) -> bool:
    return bool(arguments(node)[_FLAGS.get(op_of(node), "dropout_p")])


def _running(norm: Node, state: dict[str, Tensor]) -> Running | None:
    """Return None for a BatchNorm that is frozen by design, as detection models have them."""
    given = arguments(norm)
    mean, variance, gain = given["running_mean"], given["running_var"], given["weight"]
    if mean.op != "get_attr" or variance.op != "get_attr":
        return None
    count = str(mean.target).removesuffix("running_mean") + "num_batches_tracked"
    learns = gain is not None and gain.op == "get_attr" and isinstance(attribute(gain), nn.Parameter)
    if not (given["training"] or learns or count in state):
        return None
    momentum = given["momentum"]
    if momentum == 0 and count in state and not given["training"]:
        loss = "Export cannot tell momentum=None from 0, and it is taken as None in"
        _warn(loss, [layer_name(norm)], "For 0, freeze BatchNorm's statistics.")
        momentum = None
    return Running(str(mean.target), str(variance.target), count if count in state else None, momentum)


def _is_random(node: Node) -> bool:
    switches = op_of(node) in _FLAGS or op_of(node) in ops.ATTENTION or "dropout" in op_name(node)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not switches


def _may_have_lost_dropout(node: Node) -> bool:
    kind = module_stack(node)[-1][1].rpartition(".")[2] if module_stack(node) else ""
    if op_of(node) is aten.dropout:  # as in F.dropout(x, p if self.training else 0)
        return not arguments(node)["p"] and "Dropout" not in kind
    lost = (op_of(node) is aten.clone and "Dropout" in kind) or op_of(node) in ops.ATTENTION
    return lost or (op_of(node) in ops.SOFTMAX and kind == "MultiheadAttention")


def _warn(loss: str, names: list[str], remedy: str) -> None:
    if names := list(dict.fromkeys(names)):
        more = f" and {len(names) - 3} more" * (len(names) > 3)
        warnings.warn(f"{loss} {', '.join(map(repr, names[:3]))}{more}. {remedy}", stacklevel=2)
