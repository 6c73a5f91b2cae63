"""Traces a generating model's own code, a block at a time, and says why a KV cache cannot serve it if it cannot."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from pt2e_quant.base.errors import ExportError
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.blockwise import cutting, memory
from pt2e_quant.flow.tracing import failures
from pt2e_quant.graph.nodes import op_of, value
from pt2e_quant.hf import attention
from pt2e_quant.hf.inputs import Interface

# transformers has renamed this argument and output.
CACHE = "cache" if "cache" in {each.name for each in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
_PAST = 3  # among the graph's inputs
_ANY_SIZE = 1 << 20


class Traced(NamedTuple):
    pieces: cutting.Pieces  # whose weights may be unwritten
    interface: Interface


def trace(model: PreTrainedModel, dtype: torch.dtype | None, device: torch.device) -> Traced:
    """Cut a decoder into graphs from `Interface.inputs` to logits, or raise an ExportError with the reason alone."""
    _require_plain_state(model)
    twin, errors = _twin(model, dtype, device), []
    for counts_by_size in (False, True):
        try:
            return _trace(twin, Interface(context_limit(model), counts_by_size), dtype or model.dtype, device)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            errors.append(error)
    if isinstance(last := errors[-1], ExportError):
        raise last
    raise ExportError(f"it does not export with plain causal attention ({failures.gist(last, 1)})") from last


def context_limit(model: PreTrainedModel) -> int | None:
    return min(filter(None, [stated_limit(model), *(limit for *_, limit in _changing_rotaries(model))]), default=None)


def stated_limit(model: PreTrainedModel) -> int | None:
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def _require_plain_state(model: PreTrainedModel) -> None:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    kinds = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    if others := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise ExportError(f"it has layers of the kind {others[0]}")
    if getattr(model, "_is_stateful", False):
        raise ExportError("it has state-space or recurrent layers, whose state is no KV cache")
    if config.is_encoder_decoder:
        return
    if getattr(config, "add_cross_attention", False) or config.get_text_config() is not config:
        raise ExportError("it takes other inputs than text")
    if "position_ids" not in parameters:
        raise ExportError("it takes no position_ids")


def _trace(twin: PreTrainedModel, interface: Interface, dtype: torch.dtype, device: torch.device) -> Traced:
    kept, batch, count, length, source_length = _unusual_sizes(twin, 5)
    source: tuple[Tensor, ...] = ()
    if twin.config.is_encoder_decoder:
        encoded = torch.zeros(batch, source_length, twin.get_encoder().config.hidden_size, dtype=dtype, device=device)
        source = interface.source(encoded, None)
    tokens = torch.zeros(batch, count, dtype=torch.int64, device=device)
    inputs = interface.inputs(tokens, length - count, keep=kept, source=source)
    longest = interface.limit or _ANY_SIZE
    corners = [
        {batch: rows, kept: new if keeps_all else 1, count: new, length: total, source_length: read}
        for new, total in ((1, 1), (1, longest), (longest, longest))
        for rows, keeps_all, read in itertools.product((1, _ANY_SIZE), (False, True), (1, _ANY_SIZE))
    ]
    example = cutting.Example(inputs, corners, held=_PAST, renewed=attention.renewed)
    token = attention.current.set(seen := attention.Trace())
    try:
        pieces = cutting.cut(twin, partial(_logits, type(twin).forward), example)
    finally:
        attention.current.reset(token)
    if seen.pending or not seen.causal_masks or bool(source) != bool(seen.source_masks):
        raise ExportError("it does not cache and attend through transformers' attention interface")
    if not all(mask.is_causal() and not mask.hides_padding for mask in seen.causal_masks):
        raise ExportError("its attention mask is neither causal nor a sliding window")
    if interface.counts_by_size and _reads_values(pieces.shell, _PAST):
        raise ExportError("it reads the attention mask outside its attention")
    hiding = {bool(mask and mask.hides_padding) for mask in seen.source_masks}
    if len(hiding) > 1 or not all(mask.hides_nothing() for mask in seen.source_masks if mask):
        raise ExportError("its cross-attention hides more than padding")
    _respell_lookups(pieces.shell.graph, twin)
    return Traced(pieces, dataclasses.replace(interface, masks_source=any(hiding)))


def _logits(
    forward: Any, model: PreTrainedModel, tokens: Tensor, positions: Tensor, kept: Tensor, past: Tensor, *source: Tensor
) -> Tensor:
    taken = inspect.signature(forward).parameters
    given: dict[str, Any] = {"input_ids": tokens, "position_ids": positions}
    if source:
        encoded, attention.current.get().source_mask = source
        given = {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(encoded)}
        optional = {"decoder_position_ids": positions, "attention_mask": source[1]}
        given |= {name: tensor for name, tensor in optional.items() if name in taken}
    if past.dim():  # some models would make up a mask, which could not be told from one that hides something
        mask = attention.current.get().own_mask = past[:1].expand(tokens.shape[0], -1)
        given["decoder_attention_mask" if source else "attention_mask"] = mask
    if selects := "logits_to_keep" in taken:
        given["logits_to_keep"] = kept
    cache = {CACHE: attention.no_cache(past, has_source=bool(source))}
    logits: Tensor = forward(model, **given, **cache, use_cache=True, return_dict=True).logits
    return logits if selects else logits[:, kept]


def _reads_values(piece: cutting.Piece, index: int) -> bool:
    graph = piece.graph.graph
    reading = {graph.find_nodes(op="placeholder")[index]}
    for node in graph.nodes:
        if op_of(node) is not torch.ops.aten.sym_size and not reading.isdisjoint(node.all_input_nodes):
            reading.add(node)
    return graph.output_node() in reading


def _respell_lookups(graph: GraphModule, model: nn.Module) -> None:
    """A subclass of nn.Embedding may index its table, which no quantizer would take for a layer."""
    tables = {f"{name}.weight" for name, each in model.named_modules() if isinstance(each, nn.Embedding)}
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
        table, (rows, *others) = node.args
        if table.op == "get_attr" and table.target in tables and not others and value(rows).dtype == torch.int64:
            node.target, node.args = torch.ops.aten.embedding.default, (table, rows)
    graph.recompile()


def _unusual_sizes(model: PreTrainedModel, count: int) -> list[int]:
    """Return primes that divide none of the model's own sizes, so that a dynamic size is known by its value."""
    stated = [
        each for name, each in model.config.to_dict().items() if isinstance(each, dict) or not name.endswith("_id")
    ]
    numbers = {size for each in (*model.parameters(), *model.buffers()) for size in each.shape}
    numbers |= {each for each in pytree.tree_leaves(stated) if isinstance(each, int) and each > 0}
    primes = (n for n in itertools.count(3) if all(n % factor for factor in range(2, n)))
    return list(itertools.islice((prime for prime in primes if all(each % prime for each in numbers)), count))


def _twin(model: PreTrainedModel, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
    twin = memory.unwritten(model, dtype, device).eval()
    for module in twin.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation, config._experts_implementation = attention.IMPLEMENTATION, "batched_mm"
            config.output_hidden_states = config.output_attentions = config.output_router_logits = False
    for module, kind, _ in list(_changing_rotaries(twin)):
        prefix = f"{kind}_" if kind else ""
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())
        module.rope_type = module.rope_type | {kind: "default"} if kind else "default"
    return twin


def _changing_rotaries(model: nn.Module) -> Iterator[tuple[Any, str | None, int]]:
    """Yield the rotary embeddings that change their frequencies past some length, their layer type, and that length."""
    module: Any
    for module in model.modules():
        types = getattr(module, "rope_type", {}) if hasattr(module, "original_max_seq_len") else {}
        for kind, rope in (types if isinstance(types, dict) else {None: types}).items():
            if rope == "longrope":
                parameters = module.config.rope_parameters
                yield module, kind, (parameters[kind] if kind else parameters)["original_max_position_embeddings"]
            elif "dynamic" in rope:
                yield module, kind, module.original_max_seq_len
