"""Quantizes the submodules of any transformers model in place. Its own code, masks and cache go on running."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.pytorch_utils import Conv1D

from pt2e_quant.base.errors import PartError, QuantizationError
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.blockwise import memory
from pt2e_quant.blockwise.entries import Traced
from pt2e_quant.blockwise.parts import InPlace, run_example
from pt2e_quant.blockwise.settings import Settings
from pt2e_quant.flow.batches import Batch, Call, feed, progress
from pt2e_quant.flow.tracing import failures
from pt2e_quant.graph.guard import DynamicSize
from pt2e_quant.hf import in_place_examples as examples
from pt2e_quant.hf import in_place_limit
from pt2e_quant.layers import Reason
from pt2e_quant.parts import description
from pt2e_quant.parts.capture import Capture, Recorded
from pt2e_quant.parts.description import describe
from pt2e_quant.parts.entry import Entry, Member
from pt2e_quant.parts.interface import Arguments, Interface
from pt2e_quant.parts.structure import flatten
from pt2e_quant.parts.weights import is_within, joined, weights_of

__all__ = ["describe", "outermost_models", "quantize", "restore"]

Run = Callable[[nn.Module], Any]

# They would fill a list from inside a block, where no hook runs any more.
_RECORDING = ("output_attentions", "output_router_logits")


def quantize(model: nn.Module, batches: Iterable[Batch] | None, settings: Settings, *, within: str = "") -> Any:
    """Return a quantized copy of a transformers model, or of a module around one, such as a SentenceTransformer.

    Such a module's own layers stay in float, for it to save. With `within`, the batches are that submodule's, and
    the rest of the model is shared as it is.
    """
    root = model.get_submodule(within)
    if any(each.training for each in root.modules()):
        root = memory.with_tensors(root, Tensor.detach).eval()
    result = _Chooser(root, None if batches is None else list(map(Call.of, batches)), settings, within).run()
    in_place_limit.enforce(result)
    for module in result.modules():
        if isinstance(module, PreTrainedModel) and settings.dtype:
            module.config.dtype = settings.dtype
    return _with_submodule(model, within, result.requires_grad_(False))


def restore(model: nn.Module, described: Mapping[str, Any], graphs: Mapping[str, GraphModule]) -> None:
    """Put what `describe` gave into a model that was just built."""
    in_place_limit.enforce(description.restore(model, described, graphs))


def outermost_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, PreTrainedModel]]:
    if isinstance(module, PreTrainedModel):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from outermost_models(child, joined(path, name))


class _Chooser(InPlace):
    """Tries each block, then the children of one that no graph can stand in for, and so on down to single layers."""

    def __init__(self, model: nn.Module, batches: Sequence[Call] | None, settings: Settings, prefix: str) -> None:
        read = partial(memory.read, dtype=settings.dtype, device=settings.device)
        super().__init__(model, settings, is_calibrated=batches is not None, prefix=prefix, read=read)
        self._batches, self._modules = batches, dict(model.named_modules())
        self._unfit: dict[Hashable, str] = {}  # blocks like these need not be tried again
        self._examples: list[Run] | None = None

    def run(self) -> nn.Module:
        asked = {name for call in self._batches or () for name, given in call.kwargs.items() if given is True}
        models = dict[str, nn.Module](outermost_models(self.model)) or {"": self.model}
        names = (joined(path, name) for path, inner in models.items() for name in _candidates(inner, asked))
        waiting = {name: _interface(self._modules[name]) for name in names}
        while waiting:
            with closing(self.capture(waiting)) as capture:
                self._feed(capture)
                failed = self._quantize_outermost(waiting, capture)
            waiting = {name: each for name, each in waiting.items() if is_within(name, failed)}
        return self.finish()

    def trace(self, member: Member, capture: Capture, name: str) -> Iterator[Traced]:
        """Take only graphs that also serve the sizes which no example has."""
        for module in member.module.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._experts_implementation = "batched_mm"  # the others loop over the experts that were chosen
        structures = [flatten(call.arguments)[0] for call in capture.calls[name]]
        if any(int in each.kinds() for each in structures):
            raise PartError("it takes a number, which may be a size")
        for traced in self._tracer.trace(member, capture.calls[name], lambda call: _by_token(capture.arguments(call))):
            entry = traced.entry
            if not (entry.takes.is_plain and entry.gives.is_plain):
                raise PartError("it takes or returns an object that a file cannot hold")
            if not _is_layer(member.module) and not _is_general(entry, capture.calls[name]):
                raise PartError("its code depends on the sizes of its inputs")
            yield traced

    def _quantize_outermost(self, waiting: Mapping[str, Interface], capture: Capture) -> list[str]:
        """Return the submodules that failed after they had kept their children from being recorded."""
        chosen: list[str] = []
        failed: list[str] = []
        unreached: set[str] = set()
        for name, interface in waiting.items():
            if is_within(name, (*chosen, *failed)):
                continue
            module = self._modules[name]
            if name in capture.refusals:
                self.leave(name, f"{Reason.NO_GRAPH.value}: {capture.refusals[name]}")
                failed += [name] * bool(capture.calls[name])
            elif _is_layer(module) and all(map(self._is_read_directly, weights_of(module).values())):
                self.leave(name, Reason.READ_DIRECTLY.value)
            elif capture.calls[name]:
                chosen.append(name)
            elif (rows := self._rows_for(name, interface)) is not None:
                capture.keep(name, interface.arguments((rows,), {}))
                chosen.append(name)
                unreached |= {name} if rows.is_floating_point() else set()
            else:
                self.leave(name, Reason.NOT_CALLED.value)
        for group in progress(self.groups(chosen), "Quantizing", "submodule"):
            has_data, kind = unreached.isdisjoint(group), tuple(_kind_of(self._modules[name]) for name in group)
            try:
                if kind in self._unfit:
                    raise PartError(self._unfit[kind])
                self.quantize({name: waiting[name] for name in group}, capture, has_data=has_data)
            except QuantizationError as error:
                if has_data and not isinstance(error, PartError):
                    raise
                failed += group
                if not _is_layer(self._modules[group[0]]):
                    self._unfit[kind] = str(error)
                for name in group:
                    self.leave(name, f"{Reason.NO_GRAPH.value}: {error}" if has_data else Reason.NOT_CALLED.value)
        return failed

    def _is_read_directly(self, weight: Tensor) -> bool:
        """Say whether any code reads a weight but that of a layer which holds it."""
        readers = (self._modules[read.within[-1]] if read.within else self.model for read in self.first.reads[weight])
        return not all(_is_layer(each) and weight in set(weights_of(each).values()) for each in readers)

    def _rows_for(self, name: str, interface: Interface) -> Tensor | None:
        """Make up inputs for a layer that nothing calls: a linear one, or one more holder of a table that is in use."""
        module = self._modules[name]
        weight: Any = getattr(module, "weight", None)
        if interface.row_axes == 1:
            return self._read(weight.new_zeros(2, weight.shape[interface.kind is not Conv1D]))
        if isinstance(module, nn.Embedding) and self.first.reads[weight]:
            return torch.zeros(2, 2, dtype=torch.int64, device=self.settings.device)
        return None

    def _feed(self, capture: Capture) -> None:
        if self._examples is None:
            self._examples = list(self._find_examples(capture))
        else:
            for run in self._examples:
                _succeeds(run, capture)
        if self._batches is not None:
            with capture.running(is_typical=True) as model:
                feed(model, self._batches, "Capturing", partial(self._calibrate, model))

    def _calibrate(self, model: nn.Module, call: Call) -> None:
        if isinstance(self.model, PreTrainedModel) and (limit := in_place_limit.limit_of(self.model)):
            in_place_limit.require_fit(limit, model, *call)
        run_example(model, Call(*self._moved(tuple(call))))

    def _find_examples(self, capture: Capture) -> Iterator[Run]:
        """Yield the examples that the model runs on. It has done so by then."""
        for path, inner in outermost_models(self.model):
            given = [] if path else [call.kwargs for call in (self._batches or ())[:1]]
            for batch in given or examples.guesses(inner):
                first, *others = examples.variations(inner, batch)
                runs = [partial(self._call, path, each) for each in (first, *others)]
                if inner.can_generate():  # the cache comes first, since blocks that get one are not recorded
                    runs = [partial(self._generate, path, first), *runs]
                if any(works := [_succeeds(run, capture) for run in runs[:2]]):
                    yield from (run for run, worked in zip(runs, works, strict=False) if worked)
                    yield from (run for run in runs[2:] if _succeeds(run, capture))
                    break
            else:
                if self._batches is None:
                    warnings.warn(
                        f"No inputs for a {type(inner).__name__} could be made up, so only its linear layers are "
                        "quantized, one by one. For more speed, pass a batch as `calibration`.",
                        stacklevel=2,
                    )

    def _call(self, path: str, batch: Mapping[str, Any], model: Any) -> Any:
        return model.get_submodule(path)(**self._moved(batch))

    def _generate(self, path: str, batch: Mapping[str, Any], model: Any) -> Any:
        """A step may take other paths than a prompt."""
        inputs = {name: each for name, each in self._moved(batch).items() if not name.startswith("decoder_")}
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1, "use_cache": True}
        return model.get_submodule(path).generate(**inputs, **options)

    def _moved(self, batch: Any) -> Any:
        dtype = self.settings.dtype or next(self.model.parameters()).dtype
        return pytree.tree_map_only(Tensor, lambda x: memory.read(x, dtype, self.settings.device).clone(), batch)


def _candidates(model: nn.Module, asked: set[str]) -> Iterator[str]:
    """Yield the blocks, all within them, and the single layers outside them. Parents come first."""
    recorded = _recorded_kinds(model, asked)
    blocks: list[str] = []
    for name, module in list(model.named_modules())[1:]:
        if not weights_of(module) or type(module).forward is nn.Module.forward:
            continue
        is_listed = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList)
        if is_listed or isinstance(module, nn.Sequential) or _is_of_convolutions(module):
            blocks.append(name)
        inner = list(module.modules())[1:]
        if isinstance(module, PreTrainedModel) or any(isinstance(each, (PreTrainedModel, *recorded)) for each in inner):
            continue
        if _is_layer(module) or name in blocks or is_within(name, blocks):
            yield name


def _recorded_kinds(model: nn.Module, asked: set[str]) -> tuple[type, ...]:
    """Return the classes whose results hooks collect: as hidden states, or because a config or a batch asks."""
    found = []
    for module in (each for each in model.modules() if isinstance(each, PreTrainedModel)):
        for output, recorders in (module.can_record_outputs or {}).items():
            if output == "hidden_states" or getattr(module.config, flag := f"output_{output}", False) or flag in asked:
                found += [getattr(each, "target_class", each) for each in pytree.tree_leaves(recorders)]
    return tuple(each for each in found if isinstance(each, type))


def _is_of_convolutions(module: nn.Module) -> bool:
    """Such a network is one block if it is only ever given a tensor. Between graphs, each map would be transposed."""
    has_several = sum(isinstance(each, nn.Conv1d | nn.Conv2d) for each in module.modules()) > 1
    has_one_way_in = not any(name.startswith("forward_") for name in dir(module))
    return has_several and has_one_way_in and len(inspect.signature(module.forward).parameters) == 1


def _is_layer(module: nn.Module) -> bool:
    others = (child for name, child in module.named_children() if name != "parametrizations")
    return not any(map(weights_of, others))


def _kind_of(module: nn.Module) -> Hashable:
    return tuple(map(type, module.modules())), tuple(each.shape for each in module.parameters())


def _interface(module: nn.Module) -> Interface:
    """transformers hands each block all keywords of the model's call, of which most are for other code."""
    if type(module) is Conv1D:
        return Interface(Conv1D, row_axes=1)
    kinds = {kind for each in module.modules() for kind in type(each).__mro__ if kind not in nn.Module.__mro__}
    words = {*_RECORDING, *_words_in(sdpa_attention_forward)}
    words = words.union(
        *(_words_in(each) for kind in kinds for each in vars(kind).values() if inspect.isfunction(each))
    )
    interface = Interface.of(module)
    takes_keywords = any(each.kind is each.VAR_KEYWORD for each in interface.signature.parameters.values())
    return replace(interface, keywords=sorted(words)) if takes_keywords else interface


@cache
def _words_in(function: Callable[..., Any]) -> set[str]:
    """Return the keywords that a function could read: its parameters, and the strings in its code."""
    code = inspect.unwrap(function).__code__
    strings = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    return strings | set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _by_token(arguments: Arguments) -> Arguments:
    """Tokens from a convolution lie channels first. Traced so, each block would transpose its result back to that."""
    structure, tensors = flatten(arguments)
    return structure.filled([each.contiguous() if each.dim() == 3 else each for each in tensors])


def _is_general(entry: Entry, calls: Sequence[Recorded]) -> bool:
    inputs = entry.guard.inputs
    is_bounded = any(isinstance(size, DynamicSize) and size.high for each in inputs for size in each.shape)
    alike = [call.arguments for call in calls if flatten(call.arguments)[0] == entry.takes]
    is_related = any((each[0], each[-1]) != (">=", 2) for each in inputs[-1].relations)  # a norm needs two values
    return not is_bounded and not is_related and all(map(entry.inputs_for, alike))


def _succeeds(run: Run, capture: Capture) -> bool:
    try:
        with capture.running(is_typical=False) as model, warnings.catch_warnings(), failures.quietly():
            warnings.simplefilter("ignore")
            run(model)
    except (QuantizationError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        return False
    return True


def _with_submodule(model: nn.Module, path: str, submodule: nn.Module) -> nn.Module:
    if not path:
        return submodule
    result = memory.with_tensors(model, Tensor.detach)
    result.set_submodule(path, submodule)
    return result
