"""The manual's snippets, its generated page, and the site that is built from it."""

import ast
import html
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2e_quant as pq
from pt2e_quant.specs.presets import PRESETS
from support import sqnr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)


def what_snippets_assume(page):
    """The first example of quantizing.md defines what the other pages build on. It and the README's assume nothing."""
    if page.stem in ("README", "quantizing"):
        return {}
    names = {}
    exec(SNIPPET.search((ROOT / "docs/quantizing.md").read_text())[2], names)
    return {name: names[name] for name in ("torch", "nn", "pq", "model", "batches", "example_args")}


def check_calls(code):
    """Each name of ours has to exist, and to take the arguments that it is given."""
    nodes, ours = list(ast.walk(ast.parse(code))), {"pq": "pt2e_quant"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pt2e_quant"):
            ours |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    for node in nodes:
        called = isinstance(node, ast.Call) and re.fullmatch(r"(\w+)([.\w]*)", ast.unparse(node.func))
        if called and called[1] in ours:
            function = pkgutil.resolve_name(ours[called[1]] + called[2])
            inspect.signature(function).bind(*node.args, **{each.arg: None for each in node.keywords})


@pytest.mark.parametrize(
    "code",
    ["pq.quantise(model, x)", "pq.quantize(model)", "from pt2e_quant import hf; hf.quantize(name, colour=1)"],
)
def test_a_wrong_call_is_noticed_without_running_it(code):
    with pytest.raises((AttributeError, TypeError), match="quantise|example_args|colour"):
        check_calls(code)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, snippets = what_snippets_assume(page), SNIPPET.findall(page.read_text())
    assert len(snippets) == page.read_text().count("```python")
    for excuse, code in snippets:
        check_calls(code)
        if not excuse:
            exec(code, names)
    (x,) = names["example_args"]
    expected = names["model"](x)
    for name in {"fast", "converted", "run", "small"} & names.keys():
        assert 15 < sqnr(names[name](x), expected) < 70, f"`{name}` is not the model, quantized"
    if "tuned" in names:
        assert names["tuned"].met
        assert names["top1"](names["tuned"].model) >= 99.5
    if "KeepTheMean" in names:
        layer, ones = nn.Linear(32, 16).eval(), torch.ones(1, 32)
        corrected = pq.quantize(layer, ones, config="w2", algorithms=[names["KeepTheMean"]()])
        assert sqnr(corrected(ones), layer(ones)) > 60


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_names_in_the_text_exist(page):
    for name in re.findall(r"`(?:pq|pt2e_quant)((?:\.\w+)+)", page.read_text()):
        if not hasattr(torch.ops.pt2e_quant, name[1:]):  # a report spells our ops so too
            pkgutil.resolve_name(f"pt2e_quant{name}")


def test_each_heading_of_the_errors_page_quotes_a_message():
    sources = (path for folder in ("pt2e_quant", "quantizers", "kernels") for path in (ROOT / folder).rglob("*.py"))
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    headings = re.findall("(?m)^### (.+)", (ROOT / "docs/errors.md").read_text(encoding="utf-8"))
    assert headings
    assert [heading for heading in headings if any(part.strip() not in strings for part in heading.split("…"))] == []


def test_each_preset_and_algorithm_has_a_heading():
    headings = " ".join(re.findall("(?m)^## .+", (ROOT / "docs/presets.md").read_text(encoding="utf-8")))
    families = {re.sub(r"^w[2-6](a8-dynamic)$|^w[1-8]$", r"w\1", name) for name in PRESETS}
    spans = {"w": "`w1` to `w8`", "wa8-dynamic": "`w2a8-dynamic` to `w6a8-dynamic`"}
    assert [name for name in families if spans.get(name, f"`{name}`") not in headings] == []

    sections = re.findall(
        r'(?m)^### .+\n\n`"\w+"`, or `(\w+)\(', (ROOT / "docs/accuracy.md").read_text(encoding="utf-8")
    )
    public = {name: getattr(pq.algorithms, name) for name in set(pq.algorithms.__all__) - {"Algorithm"}}
    assert set(sections) == {name for name, kind in public.items() if issubclass(kind, pq.algorithms.Algorithm)}


def test_the_site_shows_every_lesson_and_every_public_name(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site], cwd=ROOT, check=True)
    page = (site / "tutorials/index.html").read_text(encoding="utf-8")
    blocks = [html.unescape(re.sub("<.*?>", "", code)) for code in re.findall("(?s)<pre>(.*?)</pre>", page)]
    lessons = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("tutorials/[0-9]*.py"))]
    assert len(lessons) >= 9
    assert [block for block in blocks if block in lessons] == lessons
    assert (ROOT / "tutorials/run_package.cpp").read_text() in blocks

    anchors = re.findall(r'id="pt2e_quant\.(\w+)"', (site / "api/index.html").read_text(encoding="utf-8"))
    assert set(pq.__all__) <= set(anchors)


def test_the_support_table_is_what_the_rules_give():
    printed = subprocess.check_output([sys.executable, ROOT / "docs/tools/support_table.py"], text=True)
    assert printed == (ROOT / "docs/support.md").read_text()
