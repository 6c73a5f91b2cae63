"""Segmentation and detection models keep their images in our kernels, and compute what their converted graphs do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from support import Net, batches, calls, converted, op_counts, sqnr

VIEWS = {"permute", "slice", "reshape", "flatten", "unflatten", "transpose", "squeeze", "unsqueeze", "sym_size"}


def conv(inputs=8, outputs=8, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2} | options)


def unet(mode, **options):
    def forward(m, x):
        skip = m.stem(x).relu()
        deep = F.interpolate(m.down(skip).relu(), scale_factor=2, mode=mode, **options)
        return m.head(torch.cat([deep, skip], 1))

    return Net(forward, stem=conv(3), down=conv(stride=2), head=conv(16, 2))


def pyramid():
    def forward(m, x):
        fine = m.stem(x).relu()
        coarse = m.down(fine)
        merged = m.lateral(fine) + F.interpolate(coarse, size=fine.shape[2:], mode="bilinear")
        logits = m.head(merged.relu())
        return F.interpolate(logits, size=x.shape[2:], mode="bilinear").softmax(1), m.other(coarse).sigmoid()

    layers = {"down": conv(stride=2), "lateral": conv(kernel=1), "head": conv(8, 5), "other": conv()}
    return Net(forward, stem=conv(3, stride=2), **layers)


def gated():
    def forward(m, x):
        x = F.hardswish(m.stem(x))
        y = F.silu(m.depthwise(x))
        y = m.middle(y * F.hardsigmoid(m.excite(y.mean((2, 3), keepdim=True))))
        factors = m.linear(F.adaptive_avg_pool2d(y, 1).flatten(1)).sigmoid()[..., None, None]
        y = (factors.expand_as(y) * y + x).relu()
        return m.head(y * m.spatial(y).sigmoid())

    layers = {"excite": conv(kernel=1), "middle": conv(), "spatial": conv(8, 1), "linear": nn.Linear(8, 8)}
    return Net(forward, stem=conv(3), depthwise=conv(groups=8, dilation=2, padding=2), head=conv(), **layers)


def normalized():
    def forward(m, x):
        fine = F.silu(m.group_norm(m.stem(x)))
        coarse = m.instance_norm(m.down(fine)).relu()
        levels = [m.up(coarse), F.interpolate(coarse, scale_factor=2.0, mode="bilinear"), m.last_norm(m.side(fine))]
        return m.head(torch.stack(levels).sum(0))

    norms = {"group_norm": nn.GroupNorm(2, 8), "last_norm": nn.GroupNorm(1, 8), "instance_norm": nn.InstanceNorm2d(8)}
    norms["group_norm"].weight.normal_()
    layers = {"down": conv(stride=2), "up": nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=2), "side": conv()}
    return Net(forward, stem=conv(3), head=conv(), **norms, **layers)


def detector():
    def forward(m, x):
        kept, passed = F.silu(m.stem(x)).chunk(2, 1)
        fine = F.silu(m.join(torch.cat([kept, passed, passed + F.silu(m.inner(passed))], 1)))
        levels = fine, F.silu(m.down(fine))
        boxes = torch.cat([m.boxes(level).flatten(2) for level in levels], -1)
        return boxes.unflatten(1, (2, 4)).transpose(1, 2).softmax(1)

    return Net(forward, stem=conv(3, 16), inner=conv(), join=conv(24, 8, 1), down=conv(stride=2), boxes=conv())


def from_tokens():
    def forward(m, x):
        levels = [fine := m.stem(x), m.down(fine)]
        images = [m.project(y.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(y.shape) for y in levels]
        return m.head(torch.cat([F.interpolate(y, fine.shape[2:], mode="bilinear") for y in images], 1))

    return Net(forward, stem=conv(3), down=conv(stride=2), project=nn.Linear(8, 8), head=conv(16))


MODELS = {
    "from_tokens": from_tokens,
    "nearest": lambda: unet("nearest"),
    "nearest_exact": lambda: unet("nearest-exact"),
    "bilinear": lambda: unet("bilinear"),
    "bilinear_at_corners": lambda: unet("bilinear", align_corners=True),
    "pyramid": pyramid,
    "gated": gated,
    "normalized": normalized,
    "detector": detector,
}


def assert_agrees(lowered, reference, args):
    actual, expected = (torch.utils._pytree.tree_leaves(model(*args)) for model in (lowered, reference))
    assert sqnr(actual, expected) > 40
    assert [each.stride() for each in actual] == [each.stride() for each in expected]


@pytest.mark.parametrize("name", MODELS)
def test_images_stay_in_kernels(name):
    model, data = MODELS[name]().eval(), batches(2, 3, 12, 16, count=4)
    reference = converted(model, data)
    lowered = pq.lower(reference, "x86")
    assert sqnr(reference(*data[0]), model(*data[0])) > 28
    assert_agrees(lowered, reference, data[0])
    outside = [node.target.__name__.partition(".")[0] for node in calls(lowered) if "x86" not in str(node.target)]
    assert set(outside) - VIEWS == {"contiguous"}
    assert op_counts(lowered)["int8_pointwise"] <= {"gated": 3, "pyramid": 1, "detector": 1, "normalized": 2}.get(
        name, 0
    )


@pytest.mark.parametrize("name", ["nearest", "pyramid", "gated"])
def test_images_of_other_sizes_in_a_dynamic_model(name):
    model, data = MODELS[name]().eval(), batches(2, 3, 12, 16, count=2)
    sizes = {0: torch.export.Dim("batch"), **{axis: 4 * torch.export.Dim(f"side{axis}", min=2) for axis in (2, 3)}}
    reference = converted(model, data, "w8a8-dynamic", dynamic_shapes=((sizes,),))
    lowered = pq.lower(reference, "x86")
    assert op_counts(lowered).keys() & {"resize", "gate"}
    assert_agrees(lowered, reference, (torch.randn(3, 3, 20, 8),))
    with pytest.raises(pq.QuantizationError, match=r"shape\[2\] % 4\) == 0"):
        lowered(torch.randn(3, 3, 22, 8))


def test_a_package_resizes_gates_and_joins_images_of_any_size(tmp_path):
    model = nn.Sequential(Net(lambda m, x: m.last(m.first(x)[:, :3]), first=gated(), last=pyramid())).eval()
    data = batches(2, 3, 12, 16, count=2)
    sizes = {axis: 4 * torch.export.Dim(f"side{axis}", min=2) for axis in (2, 3)}
    lowered = pq.quantize(model, data[0], data, dynamic_shapes=(sizes,))
    pq.export_aoti(lowered, data[0], tmp_path / "model.pt2", dynamic_shapes=(sizes,))
    assert_agrees(pq.load_aoti(tmp_path / "model.pt2"), lowered, (torch.randn(2, 3, 20, 8),))


def test_anchors_are_computed_once_and_results_stay_the_callers_own():
    def forward(m, x):
        features = m.stem(x).relu()
        grid = torch.arange(16).type_as(features) + features.new_full((12, 1), 0.5)
        return m.head(features) * grid.exp(), grid[0]

    model, data = Net(forward, stem=conv(3), head=conv()).eval(), batches(1, 3, 12, 16, count=2)
    lowered = pq.quantize(model, data[0], data)
    assert not op_counts(lowered).keys() & {"arange", "exp", "int8_pointwise"}
    lowered(*data[0])[1].zero_()
    assert sqnr(lowered(*data[0]), model(*data[0])) > 30
