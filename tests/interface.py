"""Lists the public interface, a fact to a line, and says which facts of an earlier listing no longer hold.

Only `PACKAGES` and `NAMED_IN_THE_MANUAL` name paths that must stay. The imports follow the code wherever it moves.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from inspect import Parameter
from pathlib import Path

import click
import torch

import pt2e_quant as pq
from pt2e_quant.algorithms.runs.recovery import _BY_NAME, BEST
from pt2e_quant.api import BACKENDS
from pt2e_quant.cli.main import commands
from pt2e_quant.kernels import cuda
from pt2e_quant.numerics.formats import FORMATS
from pt2e_quant.specs.presets import PRESETS

ROOT = Path(pq.__file__).parent
PACKAGES = ["algorithms", "hf", "observers", "patterns", "qtensor", "quantizers", "kernels.cuda", "kernels.x86"]
NAMED_IN_THE_MANUAL = ["numerics.formats.FORMATS", "numerics.formats.Format"]


def listing():
    """Each line is a name, and then a signature in brackets, a value after a colon, or nothing."""
    return [*_names(), *_results(), *_choices(), *_command("pt2e-quant", commands), *_variables(), *_ops()]


def broken(released, current):
    """Return the released lines that the current ones break, each with what it has become."""
    now = {_subject(line): line for line in current}
    return {line: now.get(_subject(line)) for line in released if not _keeps(line, now.get(_subject(line)))}


def _names():
    present = {path.stem for path in ROOT.iterdir()}  # an older release lacks some
    modules = ["pt2e_quant", *(f"pt2e_quant.{name}" for name in PACKAGES if name.split(".")[0] in present)]
    paths = [f"{module}.{name}" for module in modules for name in importlib.import_module(module).__all__]
    seen = set()
    for path in (*paths, *(f"pt2e_quant.{name}" for name in NAMED_IN_THE_MANUAL)):
        thing = pkgutil.resolve_name(path)
        yield path + _signature(thing)
        if inspect.isclass(thing) and thing not in seen:
            seen.add(thing)
            bases = (base for ours in filter(_is_ours, thing.__mro__) for base in ours.__bases__ if base is not object)
            public = (base for base in bases if not _is_ours(base) or hasattr(pq, base.__name__))
            yield from (f"{path} subclasses {base.__name__}" for base in public)
            yield from _members(path, thing)


def _results():
    """Users get these from public functions and never import them, so they are found through the annotations."""

    def hint(owner, name="return"):
        return typing.get_type_hints(getattr(owner, "fget", owner))[name]

    def first(generic):
        return typing.get_args(generic)[0]

    kinds = {
        "report": hint(pq.report),
        "report's layer": first(hint(hint(pq.report), "layers")),
        "profile": hint(pq.profile),
        "profile's timing": first(hint(hint(pq.profile), "timings")),
        "tune": hint(pq.tune),
        "tune's trial": first(hint(hint(pq.tune), "trials")),
        "rewrite's build": first(hint(pq.Rule, "rewrite"))[1],
        "match.quantized": first(hint(pq.patterns.Match.quantized)),
        "encoding": hint(pq.QuantizationSpec.encoding),
        "qparams": hint(pq.Observer.qparams),
    }
    for name, kind in kinds.items():
        yield from _members(f"<{name}>", kind)


def _members(path, kind):
    """Methods, properties, fields, and whatever a method assigns to `self`."""
    names = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for base in filter(_is_ours, kind.__mro__):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base))))
        stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
        names |= {*vars(base), *(node.attr for node in stores if ast.unparse(node.value) == "self")}
    if issubclass(kind, tuple):
        yield f"{path} unpacks to: {', '.join(kind._fields)}"
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        yield f"{path}.{name}{_signature(member) if inspect.isroutine(member) and callable(member) else ''}"


def _is_ours(kind):
    return kind.__module__.startswith("pt2e_quant")


def _signature(thing):
    if not (inspect.isroutine(thing) or inspect.isclass(thing)) or issubclass(_class_of(thing), Exception):
        return ""
    parameters = dict(inspect.signature(thing).parameters)
    if any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values()):  # they go on to a base class
        for base in filter(_is_ours, _class_of(thing).__mro__[1:]):
            inherited = inspect.signature(base).parameters.items()
            parameters |= {n: p for n, p in inherited if p.kind is Parameter.KEYWORD_ONLY and n not in parameters}
    plain = [each.replace(annotation=Parameter.empty, default=_plain(each.default)) for each in parameters.values()]
    return str(inspect.Signature(sorted(plain, key=lambda each: each.kind)))


def _class_of(thing):
    return thing if inspect.isclass(thing) else object


def _plain(default):
    """A default as a literal, which for a function is its name."""
    if default is Parameter.empty or isinstance(default, str | int | float | tuple | None):
        return default
    return getattr(default, "__name__", repr(default))


def _choices():
    for kind, names in {
        "preset": PRESETS,
        "format": FORMATS,
        "backend": BACKENDS,
        "algorithm": [*_BY_NAME, BEST],
    }.items():
        yield from (f"{kind} {name}" for name in names)


def _command(path, command):
    yield f"{path} requires: {' '.join(each.opts[-1] for each in command.params if each.required) or 'nothing'}"
    for option in (each.to_info_dict() for each in command.params if isinstance(each, click.Option)):
        takes = "no value" if option["is_flag"] else f"a value, by default {option['default']}"
        yield from (f"{path} {flag}: {takes}" for flag in option["opts"])
        yield from (f"{path} {option['opts'][-1]} {choice}" for choice in option["type"].get("choices", ()))
    yield from (f"{path} {flag}: no value" for flag in command.context_settings.get("help_option_names", ()))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", inner)


def _variables():
    sources = (
        path for folder in (ROOT, ROOT / "kernels") for path in folder.rglob("*") if path.suffix in (".py", ".cpp")
    )
    read = {name for path in sources for name in re.findall(r'"(PT2E_QUANT_\w+|CXX)"', path.read_text("utf-8"))}
    return [f"variable {name}" for name in sorted(read)]


def _ops():
    """Saved programs and packages call these by name."""
    cuda.load()
    return sorted(f"op {schema}" for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("pt2e_quant"))


def _subject(line):
    return re.split(r"\(|: ", line)[0]


def _keeps(old, new):
    if new is None or old == new:
        return new is not None
    if old.startswith("op "):
        before, after = (torch._C.parse_schema(line.removeprefix("op ")) for line in (old, new))
        return after.is_backward_compatible_with(before)
    return old.endswith(")") and new.endswith(")") and _takes_the_same_calls(_parameters(old), _parameters(new))


def _takes_the_same_calls(before, after):
    """A parameter keeps its kind, its position and its default. A new one has a default."""
    return all(
        name in after and after[name][0] == place and default in (None, after[name][1])
        for name, (place, default) in before.items()
    ) and all(default is not None for name, (_, default) in after.items() if name not in before)


def _parameters(line):
    """Map each name to how it is passed, and to its default."""
    found = ast.parse(f"def f{line.removeprefix(_subject(line))}: ...").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    places = [(index, each in found.args) for index, each in enumerate(positional)] + ["keyword"] * len(
        found.kwonlyargs
    )
    named = zip([*positional, *found.kwonlyargs], places, defaults, strict=True)
    rest = {"*": found.vararg, "**": found.kwarg}
    return {each.arg: (place, default and ast.unparse(default)) for each, place, default in named} | {
        stars: (stars, "empty") for stars, each in rest.items() if each
    }
