"""How each library quantizes a model into a file, and how it runs that file."""

import copy
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

import pt2e_quant as pq

Inputs = tuple[Tensor, ...]


class Task(NamedTuple):
    program: ExportedProgram
    calibration: list[Inputs]
    config: str
    algorithms: str | None

    @property
    def is_dynamic(self) -> bool:
        return self.config.endswith("dynamic")


class Peer(NamedTuple):
    needs: tuple[str, ...]
    suffix: str
    write: Callable[[Task, Path], Any]
    load: Callable[[Path], Callable[..., Any]]


def installed() -> list[str]:
    return [name for name, peer in PEERS.items() if all(map(find_spec, peer.needs))]


def _write_ours(task: Task, path: Path) -> None:
    example = task.calibration[0]
    lowered = pq.quantize(task.program, example, task.calibration, config=task.config, algorithms=task.algorithms)
    pq.export_aoti(lowered, example, path)


def _load_compiled(path: Path) -> Callable[..., Any]:
    torch._inductor.config.freezing = torch._inductor.config.cpp_wrapper = True  # as options, they come too late
    return torch.compile(torch.export.load(path).module())


def _converted_by_torchao(task: Task, quantizer: Any) -> ExportedProgram:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(copy.deepcopy(task.program.module()), quantizer)
    for inputs in task.calibration:
        prepared(*inputs)
    converted = convert_pt2e(prepared)
    used_only = torch.fx.GraphModule(converted, converted.graph)  # it leaves the float weights behind
    return torch.export.export(used_only, task.calibration[0])


def _write_torchao(task: Task, path: Path, reduce_range: bool) -> None:
    import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(reduce_range=reduce_range)
    torch.export.save(_converted_by_torchao(task, x86.X86InductorQuantizer().set_global(config)), path)


def _load_torchao(path: Path) -> Callable[..., Any]:
    import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401 - registers its fusions

    return _load_compiled(path)


def _write_executorch(task: Task, path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir import to_edge_transform_and_lower

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=task.is_dynamic)
    converted = _converted_by_torchao(task, xnnpack.XNNPACKQuantizer().set_global(config))
    path.write_bytes(to_edge_transform_and_lower(converted, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)


def _load_executorch(path: Path) -> Callable[..., Any]:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    return lambda *inputs, _keeps=program: method.execute(inputs)


def _feed(inputs: Inputs) -> dict[str, Any]:
    return {f"x{index}": tensor.numpy() for index, tensor in enumerate(inputs)}


def _float_onnx(task: Task, folder: Path) -> Path:
    if not (path := folder / "float.onnx").exists():
        names = list(_feed(task.calibration[0]))
        torch.onnx.export(task.program, f=path, input_names=names, external_data=False, verbose=False)
    return path


def _write_onnxruntime(task: Task, path: Path, reduce_range: bool) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, map(_feed, task.calibration), None)

    clean, options = path.with_stem("clean"), {"per_channel": True, "reduce_range": reduce_range}
    quantization.quant_pre_process(_float_onnx(task, path.parent), clean, skip_symbolic_shape=True)
    if task.is_dynamic:
        quantization.quantize_dynamic(clean, path, op_types_to_quantize=["MatMul", "Gemm"], **options)
    else:
        quantization.quantize_static(clean, path, Reader(), activation_type=quantization.QuantType.QUInt8, **options)


def _load_onnxruntime(path: Path) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda *inputs: list(map(torch.from_numpy, session.run(None, _feed(inputs))))


def _write_openvino(task: Task, path: Path) -> None:
    os.environ.setdefault("NNCF_CI", "1")  # turns its telemetry off
    import nncf
    import openvino

    quantized = nncf.quantize(
        openvino.convert_model(_float_onnx(task, path.parent)),
        nncf.Dataset(task.calibration, _feed),
        subset_size=len(task.calibration),
        model_type=nncf.ModelType.TRANSFORMER if task.is_dynamic else None,
    )
    openvino.save_model(quantized, path.with_suffix(".xml"), compress_to_fp16=False)


def _load_openvino(path: Path) -> Callable[..., Any]:
    import openvino

    config = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.compile_model(path.with_suffix(".xml"), "CPU", config).create_infer_request()
    return lambda *inputs: list(map(torch.from_numpy, request.infer(_feed(inputs)).to_tuple()))


OURS, FLOAT = "pt2e_quant", "float, Inductor"
_ONNX = ("onnxscript", "onnxruntime")
# Ours comes first, because torchao changes Inductor's global settings.
PEERS = {
    OURS: Peer((), ".pt2", _write_ours, pq.load_aoti),
    FLOAT: Peer((), ".pt2", lambda task, path: torch.export.save(task.program, path), _load_compiled),
    "torchao": Peer(("torchao",), ".pt2", partial(_write_torchao, reduce_range=False), _load_torchao),
    "torchao, 7 bits": Peer(("torchao",), ".pt2", partial(_write_torchao, reduce_range=True), _load_torchao),
    "ExecuTorch": Peer(("executorch", "torchao"), ".pte", _write_executorch, _load_executorch),
    "ONNX Runtime": Peer(_ONNX, ".onnx", partial(_write_onnxruntime, reduce_range=False), _load_onnxruntime),
    "ONNX Runtime, 7 bits": Peer(_ONNX, ".onnx", partial(_write_onnxruntime, reduce_range=True), _load_onnxruntime),
    "OpenVINO": Peer(("onnxscript", "openvino", "nncf"), ".bin", _write_openvino, _load_openvino),
}
