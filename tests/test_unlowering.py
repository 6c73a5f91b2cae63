"""A lowered model is saved and exported as the converted one that it came from."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import pt2e_quant as pq
from pt2e_quant import patterns
from pt2e_quant.quantizers import X86Quantizer
from support import Net, assert_saves_as, batches, converted, every_kind_of_weight, mlp, sqnr, tensor_bytes
from test_model_kinds import KINDS, run


@pytest.mark.parametrize("config", ["w8a8", "w4a8-dynamic", "w1", "fp8", "fp6"])
def test_every_packing_gives_its_weights_back(config, tmp_path):
    original = converted(*every_kind_of_weight(), config)
    assert_saves_as(pq.lower(original, "x86"), original, tmp_path)


@pytest.mark.parametrize("name", ["gru_and_rnn", "nested_branches", "kv_cache"])
def test_what_quantize_returns_is_saved_also_after_pickling(name, tmp_path):
    build, inputs = KINDS[name]
    model, data = build(), [inputs(step) for step in range(3)]
    lowered = pq.quantize(model, data[0], config="w4")
    pq.save(pickle.loads(pickle.dumps(lowered)), tmp_path / "model")
    assert sqnr(run(pq.load(tmp_path / "model"), data), run(converted(model, data, "w4"), data)) == torch.inf


@pytest.mark.parametrize("config", ["w8a8", "w2"])
def test_no_second_copy_is_kept(config):
    original = converted(mlp(512, 512, 512), batches(2, 512, count=1), config)
    large = [weakref.ref(tensor.untyped_storage()) for tensor in original.buffers() if tensor.nbytes > 10_000]
    lowered = pq.lower(original, "x86")
    del original
    gc.collect()
    assert large
    assert not [storage for storage in large if storage() is not None]
    bits = {"w8a8": 8.5, "w2": 2.8}[config]
    assert tensor_bytes(lowered) < 2 * 512 * 512 * bits / 8
    assert len(pickle.dumps(lowered)) < tensor_bytes(lowered) + 40_000


def test_onnx_takes_what_quantize_returns(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, data = mlp(), batches(4, 32)
    pq.export_onnx(pq.quantize(model, data[0], data), data[0], tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (result,) = session.run(None, {session.get_inputs()[0].name: data[0][0].numpy()})
    assert sqnr(torch.from_numpy(result), converted(model, data)(*data[0])) > 50


def test_a_model_that_no_longer_fits_its_converted_graph_is_refused(tmp_path):
    model, x = mlp(), torch.randn(2, 32)
    other = copy.deepcopy(model)
    other[0].bias.add_(1)
    lowered = pq.quantize(model, x, config="w4")
    with pytest.raises(pq.QuantizationError, match="exported again"):
        pq.save(torch.export.export(lowered, (x,)), tmp_path / "model")
    lowered.load_state_dict(pq.quantize(other, x, config="w4").state_dict())
    with pytest.raises(pq.QuantizationError, match="changed since it was lowered"):
        pq.save(lowered, tmp_path / "model")


@torch.library.custom_op("test_unlowering::product", mutates_args=())
def product(x: torch.Tensor, codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x @ codes.T.float() * scale


product.register_fake(lambda x, codes, scale: x.new_empty(len(x), len(codes)))


def test_another_backend_works_unless_it_packs_in_its_own_way(tmp_path):
    def backend(pack):
        def rewrite(match, build):
            weight = match.quantized(match.weight)
            stored = build.constant(pack(weight.int_repr())), build.constant(weight.scale)
            return build.call(torch.ops.test_unlowering.product.default, match.input, *stored)

        return pq.Backend(X86Quantizer, [pq.Rule(patterns.linear(), rewrite)])

    original = converted(Net(lambda m, x: m.layer(x), layer=nn.Linear(32, 8, False)), batches(2, 32, count=1), "w8")
    assert_saves_as(pq.lower(original, backend(lambda codes: codes)), original, tmp_path)
    with pytest.raises(pq.QuantizationError, match="pack weights in their own way"):
        pq.save(pq.lower(original, backend(lambda codes: codes.short())), tmp_path / "model")
