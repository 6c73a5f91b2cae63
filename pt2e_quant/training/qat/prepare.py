"""Makes a module that trains from an exported model."""

import copy
import operator
from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import EXTRA_STATE
from pt2e_quant.flow.annotate import ops_to_keep
from pt2e_quant.flow.normalize import Passes, folding, inference, inlined, recurrent, spelling
from pt2e_quant.flow.prepare import observer_nodes, with_observers
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.flow.scales import require_finite_weight
from pt2e_quant.flow.simulation import unobserved
from pt2e_quant.graph import devices, regions
from pt2e_quant.graph.builder import replace
from pt2e_quant.graph.constants import identity
from pt2e_quant.graph.guard import InputGuard
from pt2e_quant.graph.modules import Program, editable_copy
from pt2e_quant.graph.nodes import all_nodes, attribute, describe, graphs, op_name, operand, value
from pt2e_quant.graph.state import INITIAL_STATE
from pt2e_quant.layers import weights_of
from pt2e_quant.layers.kind import Kind
from pt2e_quant.numerics import blocks
from pt2e_quant.observers.given import DerivedObserver, GivenObserver
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.training.qat import batch_norm, bypass, modes
from pt2e_quant.training.qat import fake_quantizers as fake
from pt2e_quant.training.qat.folding import FOLD, fold_into_formulas
from pt2e_quant.training.qat.formulas import Formulas
from pt2e_quant.training.qat.inference_graph import INFERENCE_GRAPH, InferenceGraph, trained_part
from pt2e_quant.training.qat.state import Trainable


def is_prepared(program: Program) -> bool:
    return isinstance(program, GraphModule) and any(map(observer_nodes, graphs(program)))


def prepare_qat(program: Program, parts: list[list[Quantizer]], *, learn_scales: bool) -> GraphModule:
    source = program.module() if isinstance(program, ExportedProgram) else program
    if trained_part(source) is not None:
        raise QuantizationError("This model is already prepared for training. Train it, or convert it.")
    model = editable_copy(source)
    state = source.state_dict(keep_vars=True)
    state.pop(EXTRA_STATE, None)
    _require_trainable(model)
    if is_prepared(source):
        formulas, state = Formulas(model), _with_trainable_weights(model, state)
    else:
        model, formulas = _prepared(model, parts, state, _module_names(program))
    kept = InferenceGraph(copy.deepcopy(model.graph), formulas.as_graph())
    for node in kept.graph.nodes:
        node.meta.pop(FOLD, None)  # it would keep the stand-ins alive
    _insert_fake_quantizers(model, learn_scales)
    _restore_training(model, formulas)
    return _assembled(model, state, kept)


def _require_trainable(model: GraphModule) -> None:
    for node in all_nodes(model):
        if regions.bodies(node) and not op_name(node).startswith(("wrap_with", "tag_")):
            raise QuantizationError(
                f"{describe(node)} is control flow ({op_name(node)}), which QAT cannot train through. Write it "
                "with torch.where, or quantize this model after training."
            )
        if _reads_codes(node):
            raise QuantizationError(
                f"The weight of {describe(node)} is already stored as codes, which cannot be trained. Start from "
                "the float model."
            )


def _reads_codes(node: Node) -> bool:
    """Say whether a node is a layer of a converted or lowered model, or reads a tensor such as a QTensor."""
    stored = (attribute(source) for source in node.all_input_nodes if source.op == "get_attr")
    is_kernel = getattr(node.target, "namespace", "").startswith("pt2e_quant_")
    packed = any(hasattr(tensor, "__tensor_flatten__") for tensor in stored)
    return is_kernel or packed or any(map(dequantized, weights_of(node)))


def _module_names(program: Program) -> list[str]:
    return [entry.fqn for entry in program.module_call_graph] if isinstance(program, ExportedProgram) else []


def _prepared(
    model: GraphModule, parts: list[list[Quantizer]], state: dict[str, Tensor], module_names: list[str]
) -> tuple[GraphModule, Formulas]:
    """Take the steps of `prepare_pt2e`, and keep a record of all that they remove and training needs."""
    bypass.detach_no_grad_regions(model)
    model = inlined(model)
    modes.remove_batch_counts(model)
    in_training = bypass.recognize_stochastic_depth(model) or modes.exported_mode(model)
    formulas = Formulas(model)

    def split_and_switch(model: GraphModule) -> None:
        recurrent.split_recurrent_layers(model, with_dropout=True)
        modes.switch_to_eval(model, state)

    def fold_and_bypass(model: GraphModule) -> None:
        fold_into_formulas(model, formulas)
        model.graph.eliminate_dead_code()
        bypass.lift(model)

    Passes(
        check_mode=partial(modes.warn_of_losses, in_training=in_training, module_names=module_names),
        remove_no_ops=partial(inference.remove_no_ops, keep=bypass.matters_in_training),
        respell=partial(spelling.respell, keep=ops_to_keep(parts)),
        split_recurrent_layers=split_and_switch,
        fold_weight_expressions=partial(folding.fold_weight_expressions, on_fold=formulas.record),
        fold_channel_affines=fold_and_bypass,
        keep_leading_axes=lambda model: None,  # a bypass may end at a reshape
    ).run(model)
    model = with_observers(model, parts)
    model.graph.eliminate_dead_code()
    if in_training:  # then the buffers that it writes to are more likely learned than caches, and keep their values
        del model.meta[INITIAL_STATE]
    return model, formulas


def _with_trainable_weights(model: GraphModule, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A prepared model's parameters are frozen, and its folded weights are buffers."""
    trained = {name for name, _ in model.named_parameters()}
    for layer in filter(None, map(Kind.of, model.graph.nodes)):
        trained |= {str(unobserved(source).target) for source in filter(None, (*layer.weights, layer.bias))}
    read = {node.target for node in model.graph.find_nodes(op="get_attr")}
    return {
        name: nn.Parameter(tensor) if name in trained and tensor.is_floating_point() else tensor
        for name, tensor in state.items()
        if name in read
    }


def _insert_fake_quantizers(model: GraphModule, learned: bool) -> None:
    sites: dict[str, list[Node]] = defaultdict(list)
    for node in observer_nodes(model):
        sites[str(node.target)].append(node)

    def quantizer(name: str) -> Any:
        observer: Any = model.get_submodule(name)
        if isinstance(observer, DerivedObserver):
            setattr(model, name, fake.DerivedQuantizer(observer, [quantizer(each) for each in observer.sources]))
        elif not isinstance(observer, fake.FakeQuantizer):
            setattr(model, name, _fake_quantizer(observer, sites[name], learned))
        return model.get_submodule(name)

    for name, nodes in sites.items():
        quantizer(name)
        for site, node in enumerate(nodes):
            node.args, node.kwargs = (operand(node), site), {}


def _fake_quantizer(observer: Any, nodes: list[Node], learned: bool) -> fake.FakeQuantizer:
    first, encoding = nodes[0], observer.encoding
    like = value(operand(first))
    if encoding.dynamic:
        return fake.DynamicQuantizer(observer)
    if isinstance(observer, GivenObserver):
        is_fixed = type(observer) is GivenObserver  # by the spec. A subclass holds what a recovery method chose.
        return fake.StaticQuantizer(observer, observer.qparams(), learned=learned and not is_fixed).to(like.device)
    if all(node.kwargs.get("constant") and operand(node).target == operand(first).target for node in nodes):
        require_finite_weight(first, weight := attribute(operand(first)).detach())
        return fake.WeightQuantizer(observer, weight, learned=learned)
    grid = () if encoding.block is None else blocks.grid(like.shape, blocks.resolve(encoding.block, like.dim()))
    if not all(isinstance(count, int) for count in grid):
        raise QuantizationError(
            f"The input of {describe(next(iter(first.users)))} is {encoding}, which cannot be trained: the number of "
            "its scales changes with the input. Make the spec dynamic, or let its block span the axes that vary."
        )
    return fake.ActivationQuantizer(observer, len(nodes), grid, like.device, learned=learned)


def _restore_training(model: GraphModule, formulas: Formulas) -> None:
    graph, nodes = model.graph, list(model.graph.nodes)
    model.add_module(modes.MODE, modes.Mode(value(operand(observer_nodes(model)[0])).device))
    with graph.inserting_before(next(node for node in nodes if node.op != "placeholder")):
        mode = graph.call_module(modes.MODE)
        training, batch_statistics = (graph.call_function(operator.getitem, (mode, index)) for index in range(2))
    bypass.put_back(model, training)
    folds = {node.meta[FOLD].factor: node.meta[FOLD] for node in nodes if FOLD in node.meta}
    for node in nodes:
        if (formula := formulas.formula_of(node)) is not None:
            for factor in folds.keys() & set(formula.all_input_nodes) - formulas.restored.keys():
                batch_norm.restore_factor(folds[factor], formulas, node, batch_statistics)
            replace(node, formulas.restore(formula, node))
        elif FOLD in node.meta:
            batch_norm.simulate_fold(node, node.meta.pop(FOLD), formulas, batch_statistics)
        elif modes.RUNNING in node.meta:
            batch_norm.make_trainable(node, node.meta[modes.RUNNING], batch_statistics)
        else:
            modes.follow_mode(node, training, batch_statistics)


def _assembled(model: GraphModule, state: dict[str, Tensor], kept: InferenceGraph) -> GraphModule:
    """Give the graph a module that has copies of all the user's tensors, with their names and in their order."""
    result, copies = Trainable(nn.Module(), Graph()), {}
    for name, tensor in state.items():
        if (key := identity(tensor) if tensor.numel() else id(tensor)) not in copies:
            copies[key] = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                copies[key] = nn.Parameter(copies[key], tensor.requires_grad)
        _attach(result, name, copies[key], saved=True)
    for node in model.graph.nodes:
        if node.op == "get_attr" and node.target not in state:
            _attach(result, str(node.target), attribute(node).detach(), saved=False)
        elif node.op == "call_module":
            child = attribute(node)
            is_guard = isinstance(child, InputGuard)
            result.add_module(str(node.target), InputGuard(child.inputs, any_float=True) if is_guard else child)
    devices.follow_buffer(model.graph, f"{modes.MODE}.frozen", getattr(result, modes.MODE).frozen.device)
    result.graph = model.graph
    result.meta.update(model.meta | {INFERENCE_GRAPH: kept})
    return result.train()


def _attach(root: nn.Module, path: str, tensor: Tensor, *, saved: bool) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = root.get_submodule(parent)
    if isinstance(tensor, nn.Parameter):
        root.register_parameter(name, tensor)
    else:
        root.register_buffer(name, tensor, persistent=saved)
