"""Times what a QTensor adds to a layer's kernel, and `generate` on the result of quantize_weights against float."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import pt2e_quant as pq
from pt2e_quant.base.torch_internals import TorchDispatchMode

CONFIGS = ("w4a8-dynamic", "w8a8-dynamic", "w4", "w8")
PROMPT, NEW_TOKENS = 128, 32


class KernelCall(TorchDispatchMode):
    """Keeps the last call of one of our ops."""

    call: Callable[[], object]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, pq.QTensor) for kind in types):
            return NotImplemented
        if func.namespace == "pt2e_quant_x86":
            self.call = partial(func, *args)
        return func(*args, **(kwargs or {}))


def median_seconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The calls take turns, so that a change in the machine's speed hits them all."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, seconds, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in seconds]


def time_layers(config: str) -> None:
    layers = nn.Linear(576, 576), transformers.Conv1D(576, 576), nn.Embedding(576, 576)
    linear, conv1d, table = (layer.weight for layer in pq.quantize_weights(nn.Sequential(*layers), config))
    config_of_stack = transformers.MixtralConfig(hidden_size=576, intermediate_size=576, experts_implementation="eager")
    experts = MixtralExperts(config_of_stack)
    for each in experts.parameters():
        nn.init.normal_(each)
    stack, ends = pq.quantize_weights(experts, config).down_proj, torch.ones(8, dtype=torch.int32)
    x, bias, token = torch.randn(1, 576), torch.randn(576), torch.tensor([[7]])
    for name, call in {
        "linear": partial(F.linear, x, linear),
        "linear with a bias": partial(F.linear, x, linear, bias),
        "Conv1D": partial(torch.addmm, bias, x, conv1d),
        "embedding": partial(F.embedding, token, table),
        "experts, grouped_mm": lambda: F.grouped_mm(x, stack.transpose(-2, -1), offs=ends),
        "experts, bmm": lambda: torch.bmm(stack[token[0]], x[..., None]),
    }.items():
        with KernelCall() as kernel:
            call()
        whole, alone = median_seconds([call, kernel.call], 2000)
        print(f"{config:13} {name:19} kernel {1e6 * alone:5.1f} µs, and {1e6 * (whole - alone):5.1f} µs more")


def time_generate(name: str, configs: list[str]) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    models = {"float32": model} | {config: pq.quantize_weights(model, config) for config in configs}
    prompt = torch.arange(100, 100 + PROMPT)[None]
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    seconds = median_seconds([partial(each.generate, prompt, **options) for each in models.values()], 3)
    for config, own in zip(models, seconds, strict=True):
        print(f"{config:13} generate {1e3 * own:5.0f} ms, {seconds[0] / own:.2f} times as fast as float32")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a name or a folder; without one, single layers are timed")
    parser.add_argument("--configs", nargs="+", default=CONFIGS)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.model:
        time_generate(arguments.model, arguments.configs)
    else:
        for config in arguments.configs:
            time_layers(config)
