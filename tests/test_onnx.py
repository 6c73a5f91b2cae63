import onnx
import onnxruntime
import pytest
import torch

import pt2e_quant as pq
from pt2e_quant.quantizers import XNNPACKQuantizer
from support import batches, converted, mlp, small_resnet, sqnr, tensor_bytes

NARROW = pq.QuantizationConfig(pq.QuantizationSpec("uint4"), None, pq.preset("w8a8").weight)


def wide_mlp():
    model = mlp(256, 256, 64)
    model[2].bias = None
    return model


@pytest.mark.parametrize(
    ("build", "shape", "quantizer", "bits"),
    [
        (small_resnet, (2, 3, 32, 32), "w8a8", None),
        (small_resnet, (2, 3, 32, 32), "w8a8-dynamic", None),
        (small_resnet, (2, 3, 32, 32), "w8a16", None),
        (wide_mlp, (4, 256), XNNPACKQuantizer(), 8),
        (wide_mlp, (2, 3, 256), "w8a8", 8),
        (wide_mlp, (2, 3, 256), "w8a8-dynamic", 8),
        (wide_mlp, (2, 3, 256), NARROW, 8),
        (wide_mlp, (2, 3, 256), "w8", 8),
        (wide_mlp, (2, 3, 256), "w4a8-dynamic", 4),
        (wide_mlp, (2, 3, 256), "w4", 4),
        (wide_mlp, (2, 3, 256), "w8a16", 8),
    ],
)
def test_onnx_runtime_gives_the_converted_result_with_its_default_options(build, shape, quantizer, bits, tmp_path):
    model, data, path = build(), batches(*shape), tmp_path / "model.onnx"
    shapes = torch.export.ShapesCollection()
    shapes[data[0][0]] = {0: torch.export.Dim.DYNAMIC}
    reference = converted(model, data, quantizer, shapes.dynamic_shapes(model, data[0]))
    pq.export_onnx(reference, data[0], path, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    onnx.checker.check_model(path, full_check=True)
    assert "DequantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    assert bits is None or path.stat().st_size < tensor_bytes(model) * (bits + 2.5) / 32
    session, x = onnxruntime.InferenceSession(path), torch.randn(5, *shape[1:]) * 1.5
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(torch.from_numpy(result), reference(x)) > 48
