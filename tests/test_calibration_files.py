"""What the command line reads from calibration files: the samples that were saved, or a refusal that names the file."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import pt2e_quant as pq
from pt2e_quant.cli.data import Data
from pt2e_quant.cli.models import Model
from pt2e_quant.flow.batches import Call

GRAY = np.arange(256).reshape(16, 16)
BYTES, WORDS = GRAY.astype("uint8"), (GRAY * 257).astype("uint16")
ROWS = torch.arange(24.0)[:, None] + torch.arange(6) / 8  # 24 samples, each known by its first value


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(example, dynamic_shapes=None):
    return Model(torch.export.export(nn.Identity(), (example,), dynamic_shapes=dynamic_shapes), Call.of(example))


@pytest.fixture(scope="module")
def of_pictures():
    return model_of(torch.zeros(1, 1, 16, 16))


@pytest.fixture(scope="module")
def of_rows():
    return model_of(torch.zeros(4, 6))


def read(path, model, samples=128):
    return [call.args[0] for call in Data(Path(path), samples, [0.0], [1.0]).batches_for(model)]


def levels(model, samples=128):
    """The pictures in the current folder, from 0 to 255."""
    return (torch.cat(read(".", model, samples))[:, 0] * 255).round().numpy()


def turned(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(BYTES)).save(name, exif=exif, lossless=True)


def reversed_palette(name):
    picture = Image.fromarray(255 - BYTES)
    picture.putpalette(np.arange(255, -1, -1, dtype="uint8").repeat(3).tobytes())
    picture.save(name)


PICTURES = {
    "upper_case.PNG": Image.fromarray(BYTES).save,
    "no_suffix": lambda name: Image.fromarray(BYTES).save(name, "png"),
    "png_named.jpg": lambda name: Image.fromarray(BYTES).save(name, "png"),
    "16_bits.png": Image.fromarray(WORDS).save,
    "16_bits.tif": Image.fromarray(WORDS).save,
    "big_endian.tif": Image.frombytes("I;16B", (16, 16), WORDS.astype(">u2").tobytes()).save,
    "16_bits.pgm": lambda name: Path(name).write_bytes(b"P5 16 16 65535\n" + WORDS.astype(">u2").tobytes()),
    "10_bits.pgm": lambda name: Path(name).write_bytes(b"P5 16 16 1020\n" + (GRAY * 4).astype(">u2").tobytes()),
    "float.tif": Image.fromarray((GRAY / 255).astype("float32")).save,
    "cmyk.tif": Image.fromarray(BYTES).convert("RGB").convert("CMYK").save,
    "palette.png": reversed_palette,
    "palette.gif": reversed_palette,
    "black_with_alpha.png": Image.fromarray(np.dstack([0 * BYTES, 255 - BYTES])).save,
    "turned.png": turned,
    "turned.tif": turned,
    "turned.webp": turned,
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_is_read_as_it_is_shown(name, of_pictures):
    PICTURES[name](name)
    np.testing.assert_array_equal(levels(of_pictures), [GRAY])


def damaged(change):
    def write(name):
        Image.fromarray(BYTES).save(name)
        Path(name).write_bytes(change(Path(name).read_bytes()))

    return write


UNREADABLE = {
    "IMG_1.HEIC": lambda name: Path(name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(50)),
    "labels.tsv": lambda name: Path(name).write_text("P2\tcat\nP3\tdog\n"),
    "empty.jpg": lambda name: Path(name).touch(),
    "truncated.jpg": damaged(lambda data: data[:-20]),
    "truncated.bmp": damaged(lambda data: data[:-20]),
    "bad_chunk.png": damaged(lambda data: data[:33] + (4).to_bytes(4, "big") + data[37:]),
    "too_large.pgm": lambda name: Path(name).write_bytes(b"P5 100000 100000 255\n"),
    "floats_to_255.tif": Image.fromarray(GRAY.astype("float32")).save,
    "not_a_number.tif": Image.fromarray(np.full((16, 16), np.nan, "float32")).save,
    "32_bits.tif": Image.fromarray(GRAY.astype("int32")).save,
    "broken_link.png": lambda name: Path(name).symlink_to("nowhere.png"),
    "link_to_itself.png": lambda name: Path(name).symlink_to(name),
    "pipe.png": os.mkfifo,
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_read_is_named(name, of_pictures):
    UNREADABLE[name](name)
    with pytest.raises(pq.QuantizationError, match=f"holds no samples.*'{name}'"):
        levels(of_pictures)
    Image.fromarray(BYTES).save("sound.png")
    with pytest.warns(UserWarning, match=f"Skipping '{name}'"):
        np.testing.assert_array_equal(levels(of_pictures), [GRAY])


def test_many_label_files_hide_no_photo(of_pictures):
    for name in ("z.HEIC", *(f"{index}.txt" for index in range(100))):
        Path(name).touch()
    Image.fromarray(BYTES).save("sound.png")
    with pytest.warns(UserWarning, match=r"and 95 more.*'z.HEIC'"):
        levels(of_pictures)


@pytest.mark.filterwarnings("error::UserWarning")
def test_each_visible_picture_is_read_once(of_pictures):
    for folder in ("photos/.thumbnails", "photos/__MACOSX", "elsewhere"):
        Path(folder).mkdir(parents=True)
    for level, name in enumerate(["photos/a.png", "elsewhere/b.png", "photos/.c.png", "photos/.thumbnails/a.png"]):
        Image.new("L", (16, 16), level).save(name)
    Path("photos/__MACOSX/._a.png").write_bytes(b"\0\5\26\7")
    for link, target in {"all": ".", "best.png": "a.png", "more": "../elsewhere", "same": "../elsewhere"}.items():
        Path("photos", link).symlink_to(target)
    assert sorted(round(float(batch.max()) * 255) for batch in read("photos", of_pictures)) == [0, 1]


def test_pictures_are_drawn_from_every_folder(of_pictures):
    for level in range(4):
        Path(str(level)).mkdir()
        for index in range(20):
            Image.new("L", (16, 16), level).save(f"{level}/{index}.png")
    assert len(drawn := levels(of_pictures, samples=20)) == 20
    assert set(drawn.flat) == {0, 1, 2, 3}


def saving(held, **options):
    return lambda name: torch.save(held, name, **options)


TENSORS = {
    "tensor.PT": saving(ROWS),
    "parameter.pth": saving(nn.Parameter(ROWS)),
    "samples.pt": saving(list(ROWS)),
    "uneven_batches.pt": saving(ROWS.split([1, 0, 20, 3])),
    "tuples.pt": saving([(batch,) for batch in ROWS.split(5)]),
    "dicts.pt": saving([{"input": batch, "label": "cat"} for batch in ROWS.split(5)]),
    "stacked_batches.pt": saving(ROWS.view(8, 3, 6).half()),
    "array.npy": lambda name: np.save(name, np.asfortranarray(ROWS.numpy())),
    "big_endian.npy": lambda name: np.save(name, ROWS.numpy().astype(">f8")),
    "big_endian.npz": lambda name: np.savez_compressed(name, ROWS.numpy().astype(">f4")),
    "batches.npz": lambda name: np.savez(name, *ROWS.split(2)),
    "then_labels.npz": lambda name: np.savez(name, ROWS, np.arange(24)),
    "with_names.npz": lambda name: np.savez(name, input=ROWS, files=["a.png"] * 24),
    "any_name.safetensors": lambda name: safetensors.torch.save_file({"rows": ROWS}, name),
}


@pytest.mark.parametrize("name", TENSORS)
def test_each_sample_is_read_once(name, of_rows):
    TENSORS[name](name)
    batches = read(name, of_rows)
    assert {(batch.shape, batch.dtype, batch.requires_grad) for batch in batches} == {((4, 6), torch.float32, False)}
    assert sorted(torch.cat(batches).tolist()) == ROWS.tolist()


@pytest.mark.parametrize("batch", [1, 4, 100, 1000])
def test_a_list_that_is_sorted_by_class_gives_every_class(batch, of_rows):
    torch.save(list((torch.arange(1000) // 100).float()[:, None].repeat(1, 6).split(batch)), "sorted.pt")
    assert len(drawn := torch.cat(read("sorted.pt", of_rows))) == 128
    assert drawn.unique().tolist() == list(range(10))


def test_samples_of_several_lengths_keep_them():
    model = model_of(torch.zeros(2, 5, dtype=torch.int16), ({1: torch.export.Dim("length", max=9)},))
    torch.save([torch.full((length,), length) for length in (3, 7, 3, 9)], "tokens.pt")
    assert sorted(batch.tolist() for batch in read("tokens.pt", model)) == [[[n] * n] * 2 for n in (3, 7, 9)]
    for tokens, message in ((torch.ones(10, dtype=torch.long), "shape"), (torch.full((3,), 2**15), "cannot hold")):
        torch.save([tokens], "tokens.pt")
        with pytest.raises(pq.QuantizationError, match=message):
            read("tokens.pt", model)


REFUSED = {
    "labels.pt": (saving((ROWS, torch.arange(24.0))), "labels"),
    "targets.pt": (saving((ROWS, -ROWS)), "labels"),
    "labels_as_long_as_a_sample.pt": (saving([ROWS[:6], torch.arange(6.0)]), "labels"),
    "pairs.pt": (saving([(row, 1) for row in ROWS]), "labels"),
    "numbers.pt": (saving(ROWS.flatten().tolist()), "float that is no dense tensor"),
    "sparse.pt": (saving(ROWS.to_sparse()), "no dense tensor"),
    "transposed.pt": (saving(ROWS.T), "shape [6, 24]"),
    "bytes.pt": (saving(ROWS.byte()), "torch.uint8"),
    "model.pt": (saving(nn.ReLU()), "plain tensors"),
    "old_format.pt": (saving(ROWS, _use_new_zipfile_serialization=False), "_use_new_zipfile_serialization"),
    "nothing.pt": (saving([]), "no samples"),
    "complex.npy": (lambda name: np.save(name, ROWS.numpy() * 1j), "complex"),
    "words.npy": (lambda name: np.save(name, ["cat"]), "no dense tensor of numbers"),
    "objects.npy": (lambda name: np.save(name, [{}]), "objects"),
    "other_names.npz": (lambda name: np.savez(name, x=ROWS, y=ROWS), "['input']"),
    **{f"empty.{suffix}": (lambda name: Path(name).touch(), "again") for suffix in ("npz", "safetensors")},
}


@pytest.mark.filterwarnings("ignore:Validating sparse")
@pytest.mark.parametrize("name", REFUSED)
def test_other_tensors_are_refused_by_name(name, of_rows):
    write, cause = REFUSED[name]
    write(name)
    with pytest.raises(pq.QuantizationError, match=f"(?s)'{name}'.*{re.escape(cause)}"):
        read(name, of_rows)
