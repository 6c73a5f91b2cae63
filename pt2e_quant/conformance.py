"""A check that backend authors run on their quantizer, and on their lowering rules."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pt2e_quant.algorithms.calibration import calibrate
from pt2e_quant.algorithms.statistics.noise import Noise
from pt2e_quant.api import convert_pt2e, lower, prepare_pt2e
from pt2e_quant.base.errors import NothingAnnotatedError, QuantizationError
from pt2e_quant.base.ranks import this_rank_only
from pt2e_quant.flow.lower import Backend

_LEAST_DB = {"prepared": 80.0, "lowered": 30.0}


class _Model(nn.Module):
    def __init__(self, forward: Callable[..., Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.layers, self.compute = nn.ModuleList(layers), forward

    def forward(self, x: Tensor) -> Tensor:
        return self.compute(x, *self.layers)


def _cases(device: torch.device | str) -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    def conv(inputs: int = 8, **options: Any) -> nn.Module:
        return nn.Conv2d(inputs, 8, 3, padding=1, **options)

    def linear(**options: Any) -> nn.Module:
        return nn.Linear(32, 32, **options)

    image, tokens = (2, 8, 8, 8), (2, 8, 32)
    causal = torch.full((8, 8), -torch.inf, device=device).triu(1)
    return {
        "linear": (nn.Sequential(linear(), nn.ReLU(), linear()), (16, 32)),
        "linear without bias, on tokens": (nn.Sequential(linear(bias=False), nn.GELU(), linear(bias=False)), tokens),
        "convolution with BatchNorm": (nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU6(), conv(bias=False)), image),
        "depthwise convolution": (nn.Sequential(conv(groups=8), nn.ReLU(), conv(stride=2)), image),
        "transposed convolution": (nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), conv(4)), image),
        "pooling": (nn.Sequential(conv(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), linear()), image),
        "residual sum": (_Model(lambda x, a, b: b(F.relu(a(x) + x)), conv(), conv()), image),
        "concatenation": (_Model(lambda x, a, b: b(torch.cat([a(x), x], 1)), conv(), conv(16)), image),
        "sigmoid gate": (_Model(lambda x, a, b: b(a(x).sigmoid() * x), conv(), conv()), image),
        "layer called twice": (_Model(lambda x, a: a(a(x).tanh()), linear()), tokens),
        "integer indices": (_Model(lambda x, a: a(x)[:, torch.arange(4) + torch.arange(4)], linear()), tokens),
        "masked attention": (
            _Model(lambda x, a, b: b((a(x) @ x.mT / 8 + causal).softmax(-1) @ x), linear(), linear()),
            tokens,
        ),
    }


@this_rank_only()
def check_quantizer(
    subject: Any, *, least_db: float = 15.0, device: torch.device | str = "cpu"
) -> dict[str, float | None]:
    """Run a quantizer, or a whole Backend, on a dozen small models, and raise with a list of all that went wrong.

    For each model, preparing must keep the float result, and the converted model must export and reach
    `least_db`. A Backend's lowered model must match it. The models are on `device`. Returns each converted
    model's SQNR, or None where nothing was annotated.
    """
    results: dict[str, float | None] = {}
    faults = []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for name, (model, shape) in _cases(device).items():
            try:
                results[name] = _check(subject, model.eval().to(device), torch.randn(16, *shape).to(device), least_db)
            except NothingAnnotatedError:
                results[name] = None
            except Exception as error:  # a crash in the author's code is a finding like any other
                faults.append(f"  {name}: {type(error).__name__}: {error}")
    if faults or not any(results.values()):
        raise QuantizationError(
            "The quantizer does not conform:\n" + ("\n".join(faults) or "  it annotated none of the models")
        )
    return results


def _check(subject: Any, model: nn.Module, batches: Tensor, least_db: float) -> float:
    def compare(stage: str, actual: nn.Module, expected: nn.Module) -> float:
        noise, needed = Noise(), _LEAST_DB.get(stage, least_db)
        for x in batches[:4]:
            noise.add(actual(x), expected(x))
        if not noise.sqnr >= needed:
            raise QuantizationError(f"the {stage} model has {noise.sqnr:.1f} dB, and needs {needed:.0f}")
        return noise.sqnr

    quantizer = subject.new_quantizer() if isinstance(subject, Backend) else copy.deepcopy(subject)
    prepared = calibrate(prepare_pt2e(torch.export.export(model, (batches[0],)), quantizer), list(batches))
    compare("prepared", prepared, model)
    converted = convert_pt2e(prepared)
    sqnr = compare("converted", converted, model)
    torch.export.export(converted, (batches[0],))
    if isinstance(subject, Backend) and subject.rules:
        compare("lowered", lower(converted, subject), converted)
    return sqnr
