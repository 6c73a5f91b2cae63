"""The commands and their options."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch.fx import GraphModule

import pt2e_quant as pq
from pt2e_quant.api import BACKENDS
from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.cli import environment
from pt2e_quant.cli.backends import BackendChoice, open_backend
from pt2e_quant.cli.console import Result, prints_result, running, takes_debug
from pt2e_quant.cli.data import Data
from pt2e_quant.cli.formats import exporter_for
from pt2e_quant.cli.job import Job, names_in, recipe_of
from pt2e_quant.cli.sampling import draw
from pt2e_quant.export.table import EXPORTERS
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.reporting import Report, language, stopwatch
from pt2e_quant.reporting.errors import output_sqnr
from pt2e_quant.reporting.table import render_columns, summary

_EXISTING = click.Path(exists=True, path_type=Path)
_TEXTS = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


_JOB_OPTIONS = (
    click.argument("model"),
    click.option(
        "--backend",
        type=BackendChoice(list(BACKENDS)),
        help="Or your own, as module:NAME or file.py:NAME.  [default: the first that suits the output and the config]",
    ),
    click.option("--config", metavar="PRESET", help="Such as w8a8-dynamic or w4a8-dynamic.  [default: w8a8]"),
    click.option("--algorithms", metavar="NAMES", help="Recovery methods, such as fast, best, or smoothquant,gptq."),
    click.option("--recipe", type=_EXISTING, help="A saved recipe, in the place of --config."),
    click.option(
        "--calibration",
        type=_EXISTING,
        help="A folder of pictures, a text file, or .npy, .npz, .safetensors or .pt tensors.",
    ),
    click.option(
        "--samples", type=click.IntRange(1), default=128, show_default=True, help="How many samples to draw from that."
    ),
    click.option(
        "--mean", type=_numbers, metavar="R,G,B", help="Normalizes pictures for a saved program.  [default: ImageNet's]"
    ),
    click.option("--std", type=_numbers, metavar="R,G,B", help="Goes with --mean."),
    click.option("--strict", is_flag=True, help="Fail if a layer stays in float."),
)


def _takes_job(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_JOB_OPTIONS):
        command = option(command)
    return command


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  pt2e-quant {line}" for line in lines)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="pt2e_quant")
def commands() -> None:
    """Quantize PyTorch models.

    MODEL is a program that torch.export.save wrote, timm:NAME or hf:NAME.
    """


@commands.command(
    epilog=_examples(
        "quantize timm:resnet18.a1_in1k --calibration photos/ -o resnet.pt2",
        "quantize hf:distilbert/distilbert-base-uncased --config w8a8-dynamic -o bert.onnx",
        "quantize exported.pt2 --calibration inputs.npz --algorithms best -o model.pte",
    )
)
@_takes_job
@click.option("-o", "--output", type=_NEW_FILE, required=True, help=f"Ends in one of {', '.join(EXPORTERS)}.")
@click.option("--no-check", is_flag=True, help="Write the file without running it, or measuring it.")
@prints_result
def quantize(output: Path, no_check: bool, backend: str | None, **options: Any) -> Result:
    """Quantize MODEL, write it, and compare the file with the float model."""
    exporter, chosen = exporter_for(output, backend, recipe_of(options["config"], options["recipe"]))
    _require_no_overwrite(output, options)
    with files.writing_with_data(output, output.stem + output.suffix.lower()) as temporary:
        job = Job.of(backend=chosen, for_serving=exporter.is_for_serving, **options)
        converted = job.converted()
        model = job.lowered(converted) if exporter.takes_lowered else converted
        exporter.write(model, job.model.example, temporary, dynamic_shapes=job.model.dynamic_shapes, check=not no_check)
        del model  # its packed weights would stay in memory beside the file's
        size = sum(file.stat().st_size for file in temporary.parent.iterdir())
        untried = Result("The file was not tried.", {"quantized": {"bytes": size}})
        comparison = untried if no_check else _compare(job, _runner(job, exporter.load(temporary, job.device)), size)
    layers = pq.report(converted)
    text = f"Wrote {output}. {summary(layers)}\n\n{comparison.text}"
    in_float = {layer.name: layer.reason for layer in layers.layers if layer.reason}
    return Result(text, {"output": str(output), **comparison.data, "layers_in_float": in_float})


@commands.command(
    epilog=_examples(
        "report timm:resnet18.a1_in1k --calibration photos/",
        "report exported.pt2 --config w4a8-dynamic --html report.html",
        "report quantized.safetensors",
    )
)
@_takes_job
@click.option("--html", type=_NEW_FILE, help="Also write a self-contained page.")
@prints_result
def report(html: Path | None, backend: str | None, **options: Any) -> Result:
    """Quantize MODEL, and list each layer's format, kernel and error.

    A language model also gets its perplexity, KL divergence and top-token agreement on the --calibration text.

    MODEL may also be a .safetensors file that quantize wrote. It has no float model, so no errors are shown.
    """
    if html:
        _require_no_overwrite(html, options)
    if Path(options["model"]).suffix.lower() == ".safetensors":
        found = pq.report(pq.load(options["model"]))
    else:
        job = Job.of(backend=open_backend(backend), **options)
        found = pq.report(lowered := job.lowered(job.converted()), job.model.program, job.samples)
        if job.model.is_decoder and job.batches:
            found = language.scored(found, lowered, editable_copy(job.model.program), job.batches)
    if html:
        found.to_html(html)
    layers = [{name: getattr(layer, name) for name in _LAYER_FIELDS} for layer in found.layers]
    return Result(
        str(found), {"layers": layers, "integer_share": found.integer_share, "sqnr": found.sqnr, **_scores(found)}
    )


def _scores(found: Report) -> dict[str, float]:
    names = ("perplexity", "float_perplexity", "kl_divergence", "top_token_agreement")
    return {} if found.perplexity is None else {name: getattr(found, name) for name in names}


_LAYER_FIELDS = (
    *("name", "op", "weights", "activations", "bytes", "multiply_adds"),
    *("kernel", "reason", "remark", "own_sqnr", "accumulated_sqnr"),
)


@commands.command(
    epilog=_examples(
        "bench timm:resnet18.a1_in1k --calibration photos/ --threads 2",
        "bench exported.pt2 --config w8a8-dynamic --json",
    )
)
@_takes_job
@click.option("--threads", type=click.IntRange(1), help="[default: torch's]")
@prints_result
def bench(threads: int | None, backend: str | None, **options: Any) -> Result:
    """Quantize MODEL, and time it beside the float model: as a whole and by layer.

    Both run eagerly. A package is faster still, and quantize times that.
    """
    if not (chosen := open_backend(backend)).rules:
        raise QuantizationError(f"The kernels of {backend} run only in another runtime. Time a file with quantize -o.")
    torch.set_num_threads(threads or torch.get_num_threads())
    job = Job.of(backend=chosen, **options)
    lowered = job.lowered(job.converted())
    comparison = _compare(job, lowered, _bytes_of(lowered))
    profile = pq.profile(lowered, job.samples[0])
    return Result(f"{profile}\n\n{comparison.text}", comparison.data | {"layers": list(map(asdict, profile.timings))})


@commands.command(
    epilog=_examples(
        "generate HuggingFaceTB/SmolLM2-135M-Instruct --config w4a8-dynamic",
        'generate saved/ "Why is the sky blue?"',
    )
)
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--backend", type=BackendChoice(list(BACKENDS)), help="[default: x86]")
@click.option("--config", metavar="PRESET", help="Such as w4a8-dynamic.  [default: int8]")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=512, show_default=True, help="For each answer.")
@click.option("--temperature", type=click.FloatRange(0), default=0, help="[default: 0, for the likeliest tokens]")
@takes_debug
def generate(
    model: str,
    prompt: str | None,
    backend: str | None,
    config: str | None,
    system: str | None,
    debug: bool,
    **options: Any,
) -> None:
    """Stream a language model's answer to PROMPT. Without one, chat: each line of the input is a message.

    MODEL is a transformers model's name or folder, or a folder that a quantized one's save_pretrained wrote.
    """
    write = partial(click.echo, file=sys.stdout, nl=False)
    with running(debug):
        from pt2e_quant.cli.chat import Chat  # which needs transformers

        settings = {"backend": backend and open_backend(backend), "config": config}
        chat = Chat(model.removeprefix("hf:"), system, **{name: each for name, each in settings.items() if each})
        for line in _typed_lines() if prompt is None else [prompt]:
            chat.answer(line, write, **options)


@commands.command(
    epilog=_examples(
        "save Qwen/Qwen3-0.6B --config w4 --format compressed-tensors -o served/",
        "save HuggingFaceTB/SmolLM2-135M-Instruct --config w4a8-dynamic --format executorch -o phone/",
        "save Qwen/Qwen3-0.6B --config lut4a8-dynamic --algorithms fast --evaluation mine.txt -o small/",
    )
)
@click.argument("model")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="A folder.")
@click.option("--format", type=click.Choice(["compressed-tensors", "executorch"]), help="[default: our own]")
@click.option("--backend", type=BackendChoice(list(BACKENDS)), help="[default: the first that suits the format]")
@click.option("--config", metavar="PRESET", help="Such as w4 or fp8.  [default: int8]")
@click.option("--algorithms", metavar="NAMES", help="Recovery methods, such as fast, best, or awq,gptq.")
@click.option("--recipe", type=_EXISTING, help="A saved recipe, in the place of --config.")
@click.option("--calibration", type=_TEXTS, help="A text on each line.")
@click.option("--evaluation", type=_TEXTS, help="Other texts, on which to compare the result with the float model.")
@click.option("--samples", type=click.IntRange(1), default=128, show_default=True, help="How many of each to draw.")
@click.option("--max-length", type=int, help="The tokens that ExecuTorch's KV cache holds.  [default: 2048]")
@prints_result
def save(
    model: str,
    output: Path,
    format: str | None,
    backend: str | None,
    config: str | None,
    algorithms: str | None,
    recipe: Path | None,
    calibration: Path | None,
    evaluation: Path | None,
    samples: int,
    max_length: int | None,
) -> Result:
    """Quantize a transformers model, and write a folder for generate, for vLLM and SGLang, or for ExecuTorch."""
    from pt2e_quant import hf  # which needs transformers

    hf.storage.require_destination(output, format, max_length)
    name, choices = model.removeprefix("hf:"), recipe_of(config, recipe)
    program = exporter_for(Path(hf.executorch.FILE), backend, choices) if format == "executorch" else None
    texts, held_out = (
        draw(Data(path, samples).lines(), samples) if path else None for path in (calibration, evaluation)
    )
    quantized = hf.quantize(
        name,
        config=choices if recipe else config,
        calibration=texts,
        algorithms=names_in(algorithms) if algorithms else None,
        backend=program[1] if program else open_backend(backend),
        format=None if program else format,
    )
    found = pq.report(quantized, hf.loading.float_model(name), held_out) if held_out else pq.report(quantized)
    quantized.save_pretrained(output, format=format, max_length=max_length)
    return Result(f"Wrote {output}. {summary(found)}", {"output": str(output), **_scores(found)})


def _typed_lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " * sys.stdin.isatty()).strip():
                yield line


@commands.command(epilog=_examples("info", "info --json"))
@prints_result
def info() -> Result:
    """Show versions, the instruction set, the compiler, the GPU, and what each backend lacks.

    The first run builds the kernels.
    """
    found = environment.describe()
    rows = {name: version or "not installed" for name, version in found["versions"].items()}
    rows |= {name.replace("_", " "): found[name] or "none" for name in ("instruction_set", "compiler", "gpu")}
    rows |= {
        f"{name} {'backend' if name in BACKENDS else 'export'}": objection or "ready"
        for name, objection in found["missing"].items()
    }
    return Result("\n".join(f"{name:21}{value}" for name, value in rows.items()), found)


def _require_no_overwrite(target: Path, options: dict[str, Any]) -> None:
    for name in ("model", "calibration", "recipe"):
        if options[name] and target.exists() and Path(options[name]).exists() and target.samefile(options[name]):
            raise QuantizationError(f"Writing '{target}' would overwrite the {name}. Choose another name.")


def _runner(job: Job, loaded: Callable[..., Any]) -> Callable[..., Any]:
    """A file that holds a converted model is lowered after loading."""
    return job.lowered(loaded) if isinstance(loaded, GraphModule) else loaded


def _compare(job: Job, quantized: Callable[..., Any], size: int) -> Result:
    exact = editable_copy(job.model.program)
    decibels = output_sqnr(quantized, exact, job.samples)
    milliseconds = stopwatch.latencies({"float": exact, "quantized": quantized}, job.samples[0])
    data: dict[str, Any] = {
        "float": {"bytes": _bytes_of(exact), "milliseconds": milliseconds["float"]},
        "quantized": {"bytes": size, "milliseconds": milliseconds["quantized"], "sqnr": decibels},
    }
    columns: dict[str, Callable[[str], str]] = {
        "": lambda name: name,
        "size": lambda name: f"{data[name]['bytes'] / 1e6:,.2f} MB",
        "latency": lambda name: f"{data[name]['milliseconds']:,.2f} ms",
        "error (SQNR)": lambda name: f"{decibels:.1f} dB" if name == "quantized" else "",
    }
    where = f"{len(job.samples)} calibration batches" if job.batches else "the example input"
    table = render_columns(list(data), columns, numeric=list(columns)[1:])
    return Result(f"{table}\n\nThe float model runs eagerly. The error is measured on {where}.", data)


def _bytes_of(model: torch.nn.Module) -> int:
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values())


def main() -> None:
    """Run a command. Unlike click's own handling, a mistake in the options gets one line too."""
    try:
        sys.exit(commands(standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        hint = " See --help." if isinstance(error, click.UsageError) else ""
        click.echo(f"Error: {error.format_message()}{hint}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        click.echo("Interrupted. Nothing was written.", err=True)
        sys.exit(130)
