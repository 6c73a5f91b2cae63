"""The manual's snippets, and its generated page. `make site` checks the links."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from support import batches, mlp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(path for path in ROOT.glob("docs/*.md") if path.stem != "tutorials")]
SNIPPET = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([nn.ModuleDict({"mlp": mlp(32, 32, 32)})]), nn.Linear(32, 16)

    def forward(self, x):
        return self.head(x + self.blocks[0]["mlp"](nn.functional.scaled_dot_product_attention(x, x, x)))


def what_snippets_assume():
    model, data = Model().eval(), batches(2, 4, 32)
    names = {"pq": pq, "torch": torch, "X86Quantizer": X86Quantizer, "epochs": 4, "top1": lambda _: 0}
    names |= {"batches": data, "example_args": data[0], "x": data[0][0], "weight": torch.randn(8, 64)}
    return names | {"model": model, "fast": pq.quantize(model, data[0], data)}


def check_calls(tree):
    """Each name of ours has to exist, and to take the arguments that it is given."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.fullmatch(r"pq(\.\w+)+", name := ast.unparse(node.func)):
            inspect.signature(eval(name)).bind(*node.args, **{each.arg: None for each in node.keywords})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_snippets_assume()
    for excuse, code in SNIPPET.findall(page.read_text()):
        check_calls(ast.parse(code, page.name))
        if not excuse:
            exec(code, names)


def test_the_support_table_is_what_the_rules_give():
    printed = subprocess.check_output([sys.executable, ROOT / "docs/tools/support_table.py"], text=True)
    assert printed == (ROOT / "docs/support.md").read_text()
