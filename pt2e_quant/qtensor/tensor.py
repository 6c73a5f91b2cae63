"""The tensor subclass, and its table of ops."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import OpOverload, make_wrapper_tensor, pytree, without_torch_function
from pt2e_quant.numerics import affine
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.blocks import Sizes
from pt2e_quant.numerics.formats import Format
from pt2e_quant.qtensor import fallback, layouts
from pt2e_quant.qtensor.layouts import Description, Parts

Handler = TypeVar("Handler", bound=Callable[..., Any])
Bound = TypeVar("Bound")
_handlers: dict[Any, tuple[Callable[..., Any], ...]] = {}  # the latest first

ALIAS = "alias"  # shares another QTensor's parts, but not its description
CUT = "cut"  # passes for a view of another, but has parts of its own


def implements(*ops: Any) -> Callable[[Handler], Handler]:
    """Decorate a function that computes an op on QTensors. It is called with the op's own arguments.

    An op is a function such as `torch.sum`, or an ATen op such as `torch.ops.aten.sum`, with or without its overload.
    If the function returns `NotImplemented`, the op runs as it did before: at the least, on dequantized values.
    """

    def register(handler: Handler) -> Handler:
        _handlers.update({op: (handler, *_handlers.get(op, ())) for op in ops})
        return handler

    return register


class _Kernels(dict[Any, Any]):
    """The kernels that have been bound to one tensor's parts. A copy has other parts."""

    def __deepcopy__(self, memo: Any) -> "_Kernels":
        return _Kernels()


class QTensor(Tensor):
    """A quantized tensor whose codes are stored at their true bit width. Make one with `quantize_tensor`.

    Its `dtype` is that of the values it stands for. An op that has no quantized form runs on those values.
    """

    _kernels: _Kernels
    # Only plain values, so that torch.load(weights_only=True) can restore them.
    _part_names: tuple[str, ...]
    _description: tuple[Any, ...]
    _axes: tuple[int, ...]  # a transpose only reorders these
    _derived: str | None = None  # ALIAS or CUT

    @staticmethod
    def __new__(
        cls: Any, parts: Parts, description: Description, dtype: torch.dtype, axes: tuple[int, ...] | None = None
    ) -> Any:
        return make_wrapper_tensor(cls, *_geometry(description.shape, axes), dtype, next(iter(parts.values())).device)

    def __init__(
        self, parts: Parts, description: Description, dtype: torch.dtype, axes: tuple[int, ...] | None = None
    ) -> None:
        self._part_names, self._description = tuple(parts), tuple(description)
        self._axes = tuple(range(len(description.shape))) if axes is None else axes
        for name, part in parts.items():
            setattr(self, name, part)
        self.__dict__.pop("_kernels", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_kernels"}

    @property
    def format(self) -> Format:
        return stored(self)[1].format

    @property
    def block(self) -> Sizes:
        """The size of the parts that share a scale, where -1 is a whole axis."""
        return tuple(stored(self)[1].block[axis] for axis in self._axes)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that the codes, the scales and the zero points take."""
        return sum(part.nbytes for part in stored(self)[0].values())

    def int_repr(self) -> Tensor:
        """Return the codes, one to an element. Those of fp6 and fp4 are bit patterns in uint8."""
        return layouts.codes_of(*stored(self)).permute(self._axes)

    def q_scale(self) -> Tensor:  # type: ignore[override]
        """Return the float32 scales, with one axis for each of the tensor's."""
        return layouts.qparams_of(*stored(self)).scale.permute(self._axes)

    def q_zero_point(self) -> Tensor:  # type: ignore[override]
        """Return the zero points, shaped as the scales: int32, or float32 if they are offsets."""
        return layouts.qparams_of(*stored(self)).zero_point.permute(self._axes)

    def dequantize(self) -> Tensor:
        """Return (codes - zero point) × scale, as a plain tensor."""
        parts, description = stored(self)
        codes, qparams = layouts.codes_of(parts, description), layouts.qparams_of(parts, description)
        values = affine.dequantize(codes, qparams, description.format, description.block)
        # With this tensor's strides, since torch chooses between a view and a copy by those.
        return values.to(self.dtype).contiguous().permute(self._axes)

    def __repr__(self) -> str:  # type: ignore[override]
        layout = f"shape={tuple(self.shape)}, block={self.block}"
        return f"QTensor({self.format}, {layout}, dtype={self.dtype}, device={self.device})"

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], None]:
        """Give FSDP2 this shard's parts. A short shard is a view of as many rows as the other ranks have."""
        return [_with_padding(part) for part in stored(self)[0].values()], None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], metadata: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple["QTensor", tuple[Tensor, ...]] | None:
        """Wrap the gathered parts. FSDP2 gathers into the same memory again, so an earlier result stays right."""
        if out is not None:
            return None
        parts, description = stored(self)
        whole = description._replace(shape=(len(gathered[0]), self.shape[1]))
        return QTensor(dict(zip(parts, gathered, strict=True)), whole, dtype), ()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._part_names), (self._description, self.dtype, self._axes)

    @staticmethod
    def __tensor_unflatten__(parts: Parts, context: Any, outer_size: Any, outer_stride: Any) -> "QTensor":
        description, dtype, axes = context
        return QTensor(parts, Description(*description), dtype, axes)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for handler in () if isinstance(func, OpOverload) else _handlers.get(func, ()):
            if (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
        if fallback.reads_memory(func, args):
            return func(args[0].dequantize(), *args[1:], **kwargs)
        with without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for handler in _handlers.get(func) or _handlers.get(func.overloadpacket) or _handlers.get(func.name(), ()):
            with fallback.in_mode_of_base(func, args):
                if (result := handler(*args, **kwargs)) is not NotImplemented:
                    return result
        # In inference mode, composite ops such as chunk arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        name = func.overloadpacket.__name__
        # A collective writes to its first argument at some later time, though its schema does not say so.
        if func.namespace == "c10d" and name.endswith("_") and pytree.tree_any(lambda x: isinstance(x, cls), args[0]):
            raise fallback.refused_write(func)
        is_factory = func.namespace == "aten" and (name.startswith("new_") or name.endswith("_like"))
        with fallback.in_mode_of_base(func, args):
            return fallback.run_on_values(func, args, kwargs, cls, _blank if is_factory else cls.dequantize)


@implements(Tensor.storage)
def _storage(x: QTensor) -> Any:
    """safetensors asks for this, and torch's own error would name no remedy."""
    raise QuantizationError(
        "A QTensor has no single storage, which safetensors and save_pretrained need. Use torch.save on the "
        "state_dict, save the result of dequantize_weights, or quantize with hf.quantize."
    )


def _geometry(shape: tuple[int, ...], axes: tuple[int, ...] | None) -> tuple[torch.Size, tuple[int, ...]]:
    """Return the shape and the strides of a contiguous tensor, once it is permuted."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    order = range(len(shape)) if axes is None else axes
    return torch.Size([shape[axis] for axis in order]), tuple(strides[axis] for axis in order)


def _blank(x: QTensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def derivation(x: QTensor) -> str | None:
    """A parameter stands for itself, however it was made."""
    return None if isinstance(x, torch.nn.Parameter) else x._derived


def marked(x: QTensor, how: str) -> QTensor:
    x._derived = how
    return x


def alias_of(x: QTensor, axes: tuple[int, ...] | None = None) -> QTensor:
    return marked(QTensor(*stored(x), x.dtype, axes_of(x) if axes is None else axes), derivation(x) or ALIAS)


def with_kernels_of(x: QTensor, view: QTensor) -> QTensor:
    """Spare a view that has the same parts from binding them again."""
    view._kernels = _kernels_of(x)
    return view


def _kernels_of(x: QTensor) -> _Kernels:
    return x.__dict__.setdefault("_kernels", _Kernels())


def stored(tensor: QTensor) -> tuple[Parts, Description]:
    description = Description(*tensor._description)
    if description.layout not in layouts.ALL:
        raise QuantizationError(
            f"This QTensor has the layout {description.layout!r} from a newer release. Upgrade pt2e_quant."
        )
    return {name: getattr(tensor, name) for name in tensor._part_names}, description


def bound(tensor: QTensor, bind: Callable[[Parts, Description], Bound]) -> Bound:
    """Return what `bind` makes of a tensor's parts, and keep it for as long as the tensor has those."""
    try:
        return tensor._kernels[bind]
    except (AttributeError, KeyError):
        return _kernels_of(tensor).setdefault(bind, bind(*stored(tensor)))


def axes_of(tensor: QTensor) -> tuple[int, ...]:
    return tensor._axes


def from_codes(codes: Tensor, qparams: QParams, description: Description, dtype: torch.dtype) -> QTensor:
    return QTensor(*layouts.store(codes, qparams, description), dtype)


def _with_padding(part: Tensor) -> Tensor:
    width = part.shape[1]
    return part.as_strided((part.untyped_storage().nbytes() // (width * part.itemsize), width), (width, 1))


torch.serialization.add_safe_globals([QTensor])
