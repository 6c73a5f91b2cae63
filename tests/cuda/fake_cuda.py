"""A GPU that is not there: ordinary CUDA tensors whose memory is the host's.

Each of ATen's CUDA kernels is replaced by one that refuses a mix of devices as CUDA does, and then runs the CPU's
kernel on the same memory. So values can be read, and export and Triton's interpreter work as on a GPU.
It does not know which dtypes a CUDA kernel lacks, and has no streams, CUDA graphs, Inductor or recurrent layers.

Import the fixture `gpu` into a test module. torch cannot undo all of this, so the module needs a process of its own:
list it in test_cuda_backend.py.
"""

import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from graphlib import TopologicalSorter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cuda_support import INTERPRETED, ON_GPU
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils import _pytree as pytree

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)

# These take a CPU tensor without axes as a number.
_WITH_NUMBERS = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "copysign"),
    *("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum", "fmax", "fmin", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "lshift", "rshift"),
    *("fill", "masked_fill", "index_fill", "index_put", "index_put_impl"),
}
_INDEXING = {"index", "index_put", "index_put_impl", "unsafe_index"}  # which take indices from the CPU
_ONLY_METADATA = {
    "set",
    "is_set_to",
    "as_strided",
    "unsafe_view",
    "reshape_alias",
    "squeeze",
    "unsqueeze",
    "t",
    "transpose",
}
_COMPOSITES_THAT_ASK_THE_CARD = ("convolution", "convolution_backward", "copy_", "_to_copy")


@pytest.fixture(scope="module")
def gpu():
    """The device "cuda:0": the real one if there is one."""
    if not (ON_GPU or (INTERPRETED and not torch.cuda.is_available() and torch.backends.cuda.is_built())):
        pytest.skip("test_cuda_backend.py runs this, with a torch that was built for CUDA")
    with nullcontext() if ON_GPU else _pretending():
        yield GPU


@contextmanager
def _pretending():
    card = SimpleNamespace(name="Fake H100", major=9, minor=0, multi_processor_count=132)
    answers = {
        "_lazy_init": None,
        "synchronize": None,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "is_current_stream_capturing": False,
        "get_device_properties": card,
    }
    torch._C._ensureCUDADeviceGuardSet()
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch.object(torch.UntypedStorage, "clone", _clone))  # which deepcopy calls
        stack.enter_context(mock.patch.object(Tensor, "register_hook", _register_hook))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(mock.patch.object(torch.autograd, "_engine_run_backward", _run_backward))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that kernels are overridden
            for op in _ops_with_cuda_kernels():
                library.impl(op, partial(_run_on_host, op), "CUDA")
        yield


def _ops_with_cuda_kernels():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten" and (
            torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA") or rest in _COMPOSITES_THAT_ASK_THE_CARD
        ):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view and packet.strip("_") not in _ONLY_METADATA:
                yield op


def _run_on_host(op, *args, **kwargs):
    device = _device_of_result(op, args, kwargs)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    hosted = [_on_host(leaf) for leaf in leaves]
    host_args, host_kwargs = pytree.tree_unflatten(hosted, structure)
    if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):  # C++ had wrapped them
        kinds = (isinstance(parameter.type, torch.TensorType) for parameter in op._schema.arguments)
        host_args = [
            torch.as_tensor(arg) if is_tensor else arg for arg, is_tensor in zip(host_args, kinds, strict=False)
        ]
    result = op(*host_args, **host_kwargs)

    def on_device(tensor):
        given = next((leaf for leaf, host in zip(leaves, hosted, strict=True) if host is tensor), None)
        if given is None:
            return tensor if device == CPU else _alias(tensor, device)
        if given.is_cuda and (given.shape, given.stride()) != (tensor.shape, tensor.stride()):  # an output was resized
            given.set_(_alias(tensor, given.device))
        return given

    return pytree.tree_map_only(Tensor, on_device, result)


def _device_of_result(op, args, kwargs):
    """Raise if CUDA would."""
    name = op.overloadpacket.__name__.strip("_").removeprefix("i" if "shift" in op.__name__ else "")
    leaves = pytree.tree_leaves((args, kwargs))
    if any(isinstance(leaf, torch.Generator) and leaf.device == CPU for leaf in leaves):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({op})")
    if (asked := kwargs.get("device")) is not None:
        return GPU if asked.type == "cuda" and asked.index is None else asked
    if name == "copy":
        return args[0].device
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if name in _INDEXING and args[0].is_cuda:
        tensors = [x for x in tensors if x.is_cuda or not any(x is index for index in args[1])]
    if name in _WITH_NUMBERS:
        written = [kwargs.get("out"), args[0] if op._schema.arguments[0].alias_info else None]
        tensors = [x for x in tensors if x.is_cuda or x.dim() or any(x is each for each in written)]
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {sorted(map(str, devices))}")
    return devices.pop()


def _on_host(value):
    if isinstance(value, torch.device):
        return CPU if value.type == "cuda" else value
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    layout = (value.storage_offset(), value.shape, value.stride())
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().host, *layout)


@torch.no_grad()
def _run_backward(outputs, gradients, retain_graph, create_graph, inputs, *_, accumulate_grad, **__):
    """Autograd's own engine asks the driver for its streams. This one calls the same nodes."""
    received, consumers = defaultdict(dict), defaultdict(set)

    def send(gradient, node, position):
        like = node._input_metadata[position]
        if gradient.device != like.device and like.shape:
            raise RuntimeError(f"{node.name()} expected a gradient on device {like.device}, but got {gradient.device}")
        gradient = gradient.sum_to_size(like.shape).to(like.device, like.dtype)
        received[node][position] = gradient + received[node].get(position, 0)

    for output, gradient in zip(outputs, gradients, strict=True):
        send(gradient, *get_gradient_edge(output)[:2])
    for node in (found := list(received)):
        for source in filter(None, (source for source, _ in node.next_functions)):
            found += [source] * (source not in consumers)
            consumers[source].add(node)
    for node in TopologicalSorter(consumers).static_order():
        for position, hook in node.metadata.get("hooks", ()):
            if position in received[node] and (changed := hook(received[node][position])) is not None:
                received[node][position] = changed
        if received[node] and (accumulate_grad or node.next_functions):
            given = [received[node].get(position) for position in range(len(node._input_metadata))]
            results = getattr(node, "apply", node)(*given)
            results = results if isinstance(results, tuple) else (results,)
            if hasattr(node, "needs_input_grad"):  # a Function also answers for the arguments that are no tensors
                wanted = (result for result, needs in zip(results, node.needs_input_grad, strict=True) if needs)
                results = [next(wanted) if source else None for source, _ in node.next_functions]
            for result, (source, position) in zip(results, node.next_functions, strict=False):
                if result is not None and source is not None:
                    send(result, source, position)
    return tuple(received[edge.node].get(edge.output_nr) for edge in map(get_gradient_edge, inputs))


def _register_hook(tensor, hook):
    edge = get_gradient_edge(tensor)
    edge.node.metadata.setdefault("hooks", []).append((edge.output_nr, hook))


def _clone(storage, original=torch.UntypedStorage.clone):
    return _claiming(storage.device, original(storage.host)) if storage.is_cuda else original(storage)


def _claiming(device, host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host  # which owns the memory
    return storage


def _alias(tensor, device):
    storage = _claiming(device, tensor.untyped_storage())
    layout = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"dtype": tensor.dtype}, storage)
