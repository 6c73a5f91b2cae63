"""Quantizes a pretrained ResNet-18 on real photographs, ships it twice, and compares both with the float model."""

import argparse
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import v2

import pt2e_quant as pq

BUNDLED = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket")
CROPS = 32  # each for calibration and for evaluation


def read_photos(folder: Path | None) -> list[Image.Image]:
    if folder is None:
        return [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in BUNDLED]
    photos = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        try:
            with Image.open(path) as photo:
                photos.append(ImageOps.exif_transpose(photo).convert("RGB"))
        except OSError:
            print(f"Skipping {path}, which is not a picture.")
        if len(photos) == 2 * CROPS:
            break
    if len(photos) < 2:
        raise SystemExit(f"Found fewer than two pictures in {folder}. Name a folder with more.")
    return photos


def crops(photos: list[Image.Image]) -> list[Tensor]:
    normalize = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    crop = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(224, (0.4, 1)), v2.ToDtype(torch.float32, True), normalize])
    return [crop(photos[index % len(photos)]).as_subclass(Tensor)[None].contiguous() for index in range(CROPS)]


def run_all(model: Callable[[Tensor], Tensor], inputs: list[Tensor]) -> tuple[Tensor, float]:
    """Return the logits and the median latency in milliseconds."""
    logits, seconds = [], []
    for x in inputs:
        start = time.perf_counter()
        logits.append(model(x).clone())
        seconds.append(time.perf_counter() - start)
    return torch.cat(logits), 1e3 * statistics.median(seconds)


def load_executorch(path: Path) -> Callable[[Tensor], Tensor]:
    """ExecuTorch's C++ writes to stderr, past Python's logging, as it probes the CPU. Its errors are still raised."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        from executorch.runtime import Runtime

        program = Runtime.get().load_program(path)
        method = program.load_method("forward")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return lambda x, _keeps=program: method.execute([x])[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of your own pictures (default: scikit-image's)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the two files go")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", category=UserWarning, module="__main__|pt2e_quant")  # only ours
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    photos = read_photos(options.photos)
    calibration, evaluation = crops(photos[::2]), crops(photos[1::2])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    example, pt2, pte = calibration[0], options.out / "resnet18.pt2", options.out / "resnet18.pte"
    options.out.mkdir(parents=True, exist_ok=True)

    print(f"Quantizing ResNet-18 into {pt2} and {pte}. That takes a minute or two.\n", flush=True)
    pq.export_aoti(pq.quantize(model, example, calibration, backend="x86", strict=True), example, pt2)
    pq.export_executorch(pq.quantize(model, example, calibration, backend="xnnpack"), example, pte)

    candidates = {
        "float32, eager": (model, sum(weight.nbytes for weight in model.parameters())),
        "int8, AOTInductor": (pq.load_aoti(pt2), pt2.stat().st_size),
        "int8, ExecuTorch": (load_executorch(pte), pte.stat().st_size),
    }
    expected, _ = run_all(model, evaluation)
    print(f"{'':18} {'size':>8} {'latency':>10} {'same top-1':>11} {'SQNR':>9}")
    for name, (run, size) in candidates.items():
        logits, milliseconds = run_all(run, evaluation)
        agreement = (logits.argmax(1) == expected.argmax(1)).float().mean()
        sqnr = 20 * (expected.norm() / (logits - expected).norm()).log10()
        print(f"{name:18} {size / 1e6:5.1f} MB {milliseconds:7.1f} ms {agreement:11.0%} {sqnr:6.1f} dB")


if __name__ == "__main__":
    main()
