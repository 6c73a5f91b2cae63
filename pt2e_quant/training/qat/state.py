"""The state_dict of a model that trains. It is loaded in place, as optimizers need, or refused beforehand."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from pt2e_quant.base.errors import StateError
from pt2e_quant.base.torch_internals import TORCH_GUARD
from pt2e_quant.graph.fingerprints import fingerprint
from pt2e_quant.graph.sketch import Sketch, tensors_of
from pt2e_quant.graph.state import require_same, require_same_keys, under
from pt2e_quant.training.qat.fake_quantizers import FakeQuantizer
from pt2e_quant.training.qat.inference_graph import after_loading
from pt2e_quant.training.qat.modes import MODE


class Trainable(GraphModule):
    """A fake quantizer counts no calls, so its entry `calls` holds a digest of its spec, or 0 in earlier releases.

    A key of its own would keep torch.distributed.checkpoint from opening their checkpoints.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_state_dict_post_hook(_add_digests)
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_load_state_dict_post_hook(after_loading)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict:
            own = self.state_dict()
            if f"{MODE}.frozen" not in state_dict:  # a float model's
                ours = {MODE, *(name for name, _ in _quantizers(self))}
                own = {name: tensor for name, tensor in own.items() if name.partition(".")[0] not in ours}
            require_same_keys(own, state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy goes on training. Converting it would take the shapes, which cannot be pickled."""
        members = dict(self.named_children()) | dict(self.named_parameters(recurse=False, remove_duplicate=False))
        members.pop(TORCH_GUARD, None)
        state, buffers = self.state_dict(), self.named_buffers(recurse=False, remove_duplicate=False)
        saved = [(name, buffer, name in state) for name, buffer in buffers]
        return _unpickled, (Sketch.of(self), tensors_of(self), members, saved, self.training)


def _unpickled(
    sketch: Sketch, tensors: dict[str, Tensor], members: dict[str, Any], buffers: list[Any], training: bool
) -> GraphModule:
    model = GraphModule(nn.Module(), Graph())
    for name, member in members.items():
        setattr(model, name, member)
    for name, buffer, persistent in buffers:
        model.register_buffer(name, buffer, persistent)
    _, model.graph = sketch.filled(tensors)
    return model.train(training)


def _quantizers(model: GraphModule) -> Iterator[tuple[str, FakeQuantizer]]:
    return ((name, child) for name, child in model.named_children() if isinstance(child, FakeQuantizer))


def _digest(quantizer: FakeQuantizer) -> int:
    """It is small enough to survive the averaging of checkpoints in float32."""
    format, *others = quantizer.encoding
    return 1 + int.from_bytes(fingerprint(format.name, float(format.min), float(format.max), others)[:2], "little")


def _add_digests(model: GraphModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, quantizer in _quantizers(model):
        state[f"{prefix}{name}.calls"] = torch.full_like(quantizer.calls, _digest(quantizer))


def _before_loading(model: GraphModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    given = under(prefix, state)
    for name, quantizer in _quantizers(model):
        if round(float(given.get(f"{name}.calls", 0))) not in (0, _digest(quantizer)):
            raise StateError(
                f"This state_dict is of a model with another config, or of one that does not train: '{name}' is not "
                f"{quantizer.encoding} there. Prepare both in the same way, or load only the float model's entries."
            )
    require_same("shape", model.state_dict(), given)
