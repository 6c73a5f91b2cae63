"""Records what a release promises, in tests/saved/NAME/: its interface, and files that it wrote.

    python tests/add_release.py NAME

Run it once, with the release's code installed. test_releases.py holds every later commit to what it wrote.
"""

import gzip
import io
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import interface
import pt2e_quant as pq
from pt2e_quant.numerics.formats import FORMATS
from pt2e_quant.qtensor import gpu, sharding
from pt2e_quant.quantizers import X86Quantizer

SAVED = Path(__file__).with_name("saved")


def waves(*shape, phase=0.0):
    """Values that look random, and that no version of torch draws differently."""
    return (torch.arange(torch.Size(shape).numel()).double().square() + phase).sin().view(shape).float()


TOKENS = torch.tensor([[0, 3, 1, 4]])


def float_model(phase=0.0):
    model = nn.Sequential(nn.Embedding(5, 64), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 16)).eval()
    model.load_state_dict({name: waves(*each.shape, phase=phase) / 4 for name, each in model.state_dict().items()})
    return model


def prepared(config, model):
    return pq.prepare_pt2e(torch.export.export(model, (TOKENS,)), X86Quantizer(config))


def calibrated(config, model):
    return pq.calibrate(prepared(config, model), [TOKENS])


def converted(config, model):
    return pq.convert_pt2e(calibrated(config, model))


def lowered(config, model):
    return pq.lower(converted(config, model), "x86")


def in_training(config, model):
    program = torch.export.export(model.train(), (TOKENS,))
    return pq.calibrate(pq.prepare_qat_pt2e(program, X86Quantizer(config), learn_scales=True), [TOKENS]).eval()


def eager(config, model):
    return pq.quantize_weights(model, config)


# A state dict loads into a model that is made in the same way, from other weights.
STATE_DICTS = {
    "eager w4": partial(eager, "w4"),
    "eager w8a8-dynamic": partial(eager, "w8a8-dynamic"),
    "calibrated w8a8": partial(calibrated, "w8a8"),
    "converted w4a8-dynamic": partial(converted, "w4a8-dynamic"),
    "lowered w8a8-dynamic": partial(lowered, "w8a8-dynamic"),
    "in training w8a8": partial(in_training, "w8a8"),
    "fp8 training": pq.prepare_fp8_training,
    "sparse training": pq.prepare_sparse_training,
}


def output(model):
    """A calibrated model computes in float, so only its conversion shows what it has observed."""
    observes = any(isinstance(module, pq.Observer) for module in model.modules())
    return (pq.convert_pt2e(model) if observes else model)(TOKENS)


def qtensors():
    """Each format in each layout that takes it."""
    weight = waves(3, 64)
    for name, format in FORMATS.items():
        yield f"flat {name}", (flat := pq.quantize_tensor(weight, name, (1, 16 if name == "nvfp4" else 32)))
        yield f"sharded {name}", as_shard(flat)
        if format.bits <= 8:
            spec = pq.QuantizationSpec(name, flat.block, symmetric=name.startswith("fp"))
            yield from for_kernels(name, pq.QuantizationConfig(weight=spec))
    for config in ("w8", "w8a8-dynamic", "w4", "w1.58a8-dynamic", "w1", "fp8"):
        yield from for_kernels(config, config)
    yield "flat per tensor", pq.quantize_tensor(weight, "int8", symmetric=True)
    yield "flat with offsets", pq.quantize_tensor(weight, "uint4", (1, 32), float_offset=True)
    yield "flat transposed bfloat16", pq.quantize_tensor(weight.bfloat16(), "int3", (2, 16)).T


def as_shard(tensor):
    with mock.patch.object(sharding, "called_by_fsdp", return_value=True):
        return tensor.new_zeros(tensor.shape).copy_(tensor)


def for_kernels(name, config):
    layer = nn.Linear(64, 3)
    layer.weight.copy_(waves(3, 64))
    yield f"x86 {name}", pq.quantize_weights(layer, config).weight
    with mock.patch.object(gpu, "serves", return_value=True):  # the layouts for a GPU are made by plain torch ops
        on_gpu = pq.quantize_weights(layer, config).weight
    yield f"cuda {name}", on_gpu


def pickled_models():
    for config in ("w8", "w8a8-dynamic", "w4a8-dynamic", "w1", "fp8", "fp6"):
        yield f"eager {config}", eager(config, float_model())
    for make in (converted, lowered):
        yield f"{make.__name__} w8a8", make("w8a8", float_model())
    yield "lowered w4a8-dynamic", lowered("w4a8-dynamic", float_model())
    yield "fp8 training", pq.prepare_fp8_training(float_model())
    yield "sparse training", pq.prepare_sparse_training(float_model())


def own_file(model):
    with tempfile.TemporaryDirectory() as folder:
        pq.save(model, path := Path(folder, "model.safetensors"))
        return path.read_bytes()


def exported_program(model):
    program = torch.export.export(model, (TOKENS,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names folders of this machine
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def archives():
    """Map the name of each kind of file to its cases. A case is a file's bytes, and what it computed then."""
    states = {name: make(float_model()) for name, make in STATE_DICTS.items()}
    configs = ("w8a8", "w8a16", "w4a8-dynamic", "w3", "w1", "fp8", "fp6")
    graphs = {f"converted {config}": converted(config, float_model()) for config in configs}
    programs = {name: graphs[name] for name in ("converted w8a8", "converted fp8")}
    programs |= {f"lowered {config}": lowered(config, float_model()) for config in ("w8a8", "w4a8-dynamic")}
    return {
        "qtensors": {name: (pickled(each), each.dequantize()) for name, each in qtensors()},
        "state_dicts": {name: (pickled(each.state_dict()), output(each)) for name, each in states.items()},
        "pickled_models": {name: (pickled(each), output(each)) for name, each in pickled_models()},
        "own_files": {name: (own_file(each), output(each)) for name, each in graphs.items()},
        "exported_programs": {name: (exported_program(each), output(each)) for name, each in programs.items()},
    }


def read(archive):
    """Return an archive's cases. Reading it needs nothing of pt2e_quant."""
    cases = torch.load(io.BytesIO(gzip.decompress(archive.read_bytes())), weights_only=True)
    return {name: (file.numpy().tobytes(), result) for name, (file, result) in cases.items()}


@torch.no_grad()
def main(release):
    written, lines = archives(), interface.listing()
    (folder := SAVED / release).mkdir()  # a release is never recorded again
    (folder / "interface.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    for kind, cases in written.items():
        plain = {name: (torch.tensor(list(file), dtype=torch.uint8), result) for name, (file, result) in cases.items()}
        (folder / f"{kind}.pt.gz").write_bytes(gzip.compress(pickled(plain), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
