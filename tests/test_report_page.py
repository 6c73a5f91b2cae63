"""A report's page, as a real browser shows it."""

import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import pt2e_quant as pq
from support import Net, batches, converted, mlp, small_resnet

MARKUP = "<img src=x onerror=alert(1)><b>größe&amp;{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:  # which turns the browser's background networking off
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    page, problems, path = browser.new_page(), [], tmp_path / "report.html"
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def show(report):
        report.to_html(path)
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert problems == []


def test_the_page_shows_errors_advice_times_and_sizes(show):
    model, data = small_resnet(), batches(2, 3, 32, 32, count=2)
    coarse = pq.QuantizationConfig(
        pq.preset("w8a8").input_activation, None, pq.QuantizationSpec("int3", symmetric=True)
    )
    report = pq.report(pq.quantize(model, data[0], data, config=pq.Recipe(layers={"down": coarse})), model, data)
    page = show(report)

    points = [circle.bounding_box() for circle in page.locator("#errors .own circle").all()]
    assert [point["x"] for point in points] == sorted(point["x"] for point in points)
    by_height = sorted(zip(points, report.layers, strict=True), key=lambda pair: -pair[0]["y"])
    assert [layer for _, layer in by_height] == sorted(report.layers, key=lambda layer: layer.own_sqnr)

    worst = page.locator("#worst > ol > li").first
    assert worst.inner_text().startswith("down:")
    assert '"equalize"' in worst.inner_text()
    worst.locator("a").click()
    assert page.locator("tr:target .name").inner_text() == "down"

    rows = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
    assert [(row[1], row[-1]) for row in rows] == [(layer.name, f"{layer.bytes:,}") for layer in report.layers]
    assert all(float(row[-3]) > 0 for row in rows)


def test_a_histogram_shows_what_is_clipped(show):
    model, x = mlp(), torch.linspace(0, 1, 4096).view(128, 32)
    page = show(pq.report(converted(model, [(x,)]), model, [(2 * x,)]))
    figure = page.locator("#histograms figure").first
    covered, values = (figure.locator(part).bounding_box() for part in (".range", "path"))
    assert covered["x"] == pytest.approx(values["x"], abs=2)
    assert covered["width"] / values["width"] == pytest.approx(0.5, abs=0.02)
    assert float(figure.inner_text().split()[-2].rstrip("%")) == pytest.approx(50, abs=1)


@pytest.mark.parametrize("measured", [True, False])
def test_a_module_s_name_stays_text(show, measured):
    model, data = Net(lambda m, x: m.parts[MARKUP](x), parts=nn.ModuleDict({MARKUP: nn.Linear(32, 8)})), batches(4, 32)
    page = show(pq.report(converted(model, data), *(model, data) * measured))
    assert page.locator(".name").all_inner_texts() == [f"parts.{MARKUP}"] * (3 if measured else 1)
    assert page.locator("img, script, .name *").count() == 0


def test_rescaled_channels_are_compared_with_the_float_model_s():
    model, data = small_resnet(), batches(2, 3, 32, 32)
    result = pq.quantize(model, data[0], data, algorithms=[pq.algorithms.SmoothQuant(0.7)])
    assert all(layer.own_sqnr > 28 and layer.accumulated_sqnr > 22 for layer in pq.report(result, model, data).layers)
