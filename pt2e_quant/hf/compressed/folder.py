"""Writes the checkpoint and its config."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_NAME

from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.hf.compressed import schemes
from pt2e_quant.hf.compressed.checkpoint import Checkpoint
from pt2e_quant.hf.compressed.schemes import Scheme


def write(model: Any, graphs: Iterable[GraphModule], floats: Mapping[str, Tensor], folder: Path) -> PreTrainedConfig:
    """Write the tensors of a model's converted graphs and of its other modules. Return the config that they need."""
    config = copy.deepcopy(model.config)
    skeleton = _skeleton(model.float_class, config)
    checkpoint = Checkpoint(skeleton, config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32)
    checkpoint.add_floats(floats)
    for graph in graphs:
        checkpoint.add_graph(graph)
    if not checkpoint.schemes:
        raise QuantizationError(f"No linear layer is quantized, so {schemes.NAME} would hold a float model.")
    _fill_tied(checkpoint, skeleton)
    if _differing(checkpoint, skeleton):
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
        skeleton = _skeleton(model.float_class, type(config).from_dict(config.to_dict()))
        if name := _differing(checkpoint, skeleton):
            raise schemes.refusal(name, "a weight that is quantized unlike one that it is tied to", schemes.STATE_IT)
    kept = {name: each for name, each in checkpoint.floats.items() if name not in skeleton.all_tied_weights_keys}
    tensors = revert_weight_conversion(skeleton, kept) | checkpoint.quantized
    with files.writing(folder / SAFE_WEIGHTS_NAME) as file:
        save_file(_unshared(tensors), file, {"format": "pt"})
    config.quantization_config = _quantization_config(checkpoint, skeleton)
    return config


def _skeleton(kind: Any, config: PreTrainedConfig) -> Any:
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(config))


def _ties(skeleton: nn.Module) -> Iterable[list[str]]:
    names = defaultdict(list)
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    return names.values()


def _fill_tied(checkpoint: Checkpoint, skeleton: nn.Module) -> None:
    """Give each of the model's names a value. A graph knows a tied weight only by the names that it is called under."""
    for names in _ties(skeleton):
        known = next((checkpoint.floats[name] for name in names if name in checkpoint.floats), None)
        for name in (each for each in names if each not in checkpoint.schemes):
            if known is None:
                what = "a tensor that the quantized model has dropped, transposed or folded into a layer"
                raise schemes.refusal(name, what, schemes.OWN_FORMAT)
            checkpoint.floats.setdefault(name, known)


def _differing(checkpoint: Checkpoint, skeleton: nn.Module) -> str | None:
    """Return a name that is tied to another, but has no longer the same value."""
    for first, *others in _ties(skeleton):
        for name in others:
            a, b = checkpoint.floats.get(first), checkpoint.floats.get(name)
            if a is None or b is None or not (a is b or torch.equal(a, b)):
                return name
    return None


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    seen: dict[int, str] = {}
    return {
        name: each.contiguous() if seen.setdefault(each.untyped_storage().data_ptr(), name) == name else each.clone()
        for name, each in tensors.items()
    }


def _quantization_config(checkpoint: Checkpoint, skeleton: Any) -> dict[str, Any]:
    """transformers looks layers up by its modules' names, and vLLM by the checkpoint's, so both are listed."""

    def both_names(path: str) -> list[str]:
        saved = revert_weight_conversion(skeleton, {f"{path}.weight": skeleton.get_parameter(f"{path}.weight")})
        return sorted({path, *(name.removesuffix(".weight") for name in saved)})

    targets: dict[Scheme, list[str]] = defaultdict(list)
    for name, scheme in checkpoint.schemes.items():
        is_stack = skeleton.get_parameter(name).dim() == 3
        targets[scheme] += _patterns(checkpoint.layers[name]) if is_stack else both_names(name.removesuffix(".weight"))
    stacks = {name: scheme for name, scheme in checkpoint.schemes.items() if skeleton.get_parameter(name).dim() == 3}
    for name, scheme in stacks.items():
        if scheme != next(iter(stacks.values())):
            raise schemes.refusal(name, "experts of several formats", "Give all experts one config.")
    modules = dict(skeleton.named_modules(remove_duplicate=False))
    # vLLM makes a linear layer of a router too.
    matrices = (path for path, each in modules.items() if getattr(getattr(each, "weight", None), "ndim", 0) == 2)
    in_float = (path for path in matrices if f"{path}.weight" not in checkpoint.schemes)
    ignored = [name for path in in_float if not isinstance(modules[path], nn.Embedding) for name in both_names(path)]
    has_float_stack = any(each.dim() == 3 and min(each.shape) > 1 for each in checkpoint.floats.values())
    is_uniform = len(targets) == 1 and not has_float_stack and _head_is_float(checkpoint, skeleton)
    formats = {scheme.format for scheme in targets}
    return {
        "quant_method": schemes.NAME,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": scheme.group(["Linear"] if is_uniform else list(dict.fromkeys(names)))
            for index, (scheme, names) in enumerate(targets.items())
        },
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


def _head_is_float(checkpoint: Checkpoint, skeleton: Any) -> bool:
    """vLLM does not count the head as a `Linear`, so a quantized one has to be named."""
    head = getattr(skeleton.get_output_embeddings(), "weight", None)
    return not any(skeleton.get_parameter(name) is head for name in checkpoint.schemes)


def _patterns(experts: list[str]) -> list[str]:
    """transformers finds the experts' scheme by a regular expression. vLLM has its own names for their matrices."""
    return sorted({"re:" + re.escape(name.rsplit(".", 2)[0]) + r"\..*" for name in experts})
