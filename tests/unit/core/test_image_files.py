"""What cameras, scanners and drawing programs write, and the folders that people keep it in."""

import numpy as np
import pytest
from PIL import Image

from securesplit import InputError
from securesplit.core.config.job import DatasetConfig
from securesplit.core.config.read_options import ReadOptions
from securesplit.core.config.sides import PartyConfig
from securesplit.core.inputs.images import load_images
from securesplit.core.inputs.labelled import read_examples

# No two turns or mirror images of it are alike, and JPEG's blocks keep its shades.
PICTURE = np.uint8([[0, 80], [160, 240]]).repeat(8, 0).repeat(8, 1)
GREY = Image.fromarray(PICTURE)


def examples(root):
    return read_examples(
        PartyConfig(path=root, read=ReadOptions(image_size=16)), None, ("id", "label")
    )


def shades(root):
    plain = {"image": [16, 16, 3], "pixels": 768, "mean": 0, "spread": 1}
    return examples(root).features.encode(plain).reshape(-1, 16, 16, 3)[..., 0]


@pytest.fixture
def save(tmp_path):
    def save(name, image=GREY, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)

    return save


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *[(f"16.{suffix}", PICTURE.astype("<u2") * 257) for suffix in ("png", "tif", "pgm")],
        ("big-endian.tif", (PICTURE.astype("u2") * 257).astype(">u2")),
        ("32.tif", PICTURE.astype("i4") * 257),
        ("32-holding-8.tif", PICTURE.astype("i4")),
        ("unit.tif", PICTURE.astype("f4") / 255),
        ("float.tif", PICTURE.astype("f4")),
        ("cmyk.jpg", GREY.convert("CMYK")),
        ("palette.gif", GREY.convert("P")),
        ("opaque.png", GREY.convert("LA")),
        *[(f"other.{suffix}", GREY.convert("RGB")) for suffix in ("jfif", "JPE", "tga", "jp2")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_depth_and_format_gives_the_same_picture(name, image, save, tmp_path):
    save(f"a/{name}", image)
    np.testing.assert_allclose(shades(tmp_path)[0], PICTURE, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, PICTURE[:, ::-1]), (3, PICTURE[::-1, ::-1]), (6, np.rot90(PICTURE)), (5, PICTURE.T)],
)
def test_a_cameras_orientation_is_applied(suffix, orientation, stored, save, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    save(f"a/0.{suffix}", stored, exif=exif)
    np.testing.assert_allclose(shades(tmp_path)[0], PICTURE, atol=2)


def test_a_drawing_on_nothing_is_seen_whatever_its_ink(save, tmp_path):
    drawn = PICTURE > 100
    for ink in (0, 255):
        save(
            f"a/{ink}.png",
            np.uint8([*[np.full_like(PICTURE, ink)] * 3, 255 * drawn]).transpose(1, 2, 0),
        )
    palette = Image.fromarray(np.uint8(drawn))
    palette.putpalette([0] * 6)
    save("a/palette.png", palette, transparency=0)
    np.testing.assert_array_equal(shades(tmp_path), 255 * np.array([~drawn, drawn, ~drawn]))


def test_few_bits_in_a_deep_file_are_kept_and_dark_images_stay_dark(save, tmp_path, caplog):
    save("sensor/a/0.png", PICTURE.astype("u2"))
    features = examples(tmp_path / "sensor").features
    inputs = features.encode(features.fit([0]))[0, ::3]
    np.testing.assert_allclose(inputs, (PICTURE.ravel() - 120.0) / PICTURE.std(), atol=1e-4)
    load_images(DatasetConfig(name="folder", root=tmp_path / "sensor"))
    assert "only 2 shades" in caplog.text
    save("floats/a/bright.tif", PICTURE.astype("f4"))
    save("floats/a/dark.tif", PICTURE.astype("f4") / 240)
    assert shades(tmp_path / "floats").max((1, 2)).tolist() == [240, 1]


@pytest.mark.parametrize("values", [PICTURE.astype("i4") - 1000, PICTURE * np.float32("nan")])
def test_values_that_are_no_shades_are_refused_by_name(values, save, tmp_path):
    save("a/scan.tif", values)
    with pytest.raises(InputError, match=r"scan\.tif holds values from"):
        examples(tmp_path)


def test_further_pages_and_unread_files_are_counted(save, tmp_path, caplog):
    save("a/pages.tif", save_all=True, append_images=[GREY.rotate(90)])
    save("loose.png")
    for name in ("1.heic", "2.svg", "notes.txt", ".DS_Store", "Thumbs.db"):
        (tmp_path / "a" / name).touch()
    np.testing.assert_array_equal(shades(tmp_path), [PICTURE])
    unread, loose, pages = caplog.messages
    assert "Skipped 2 files" in unread and "1.heic" in unread
    assert "Skipped 1 file " in loose and "loose.png" in loose
    assert "first frame" in pages and "pages.tif" in pages


@pytest.mark.parametrize(
    ("folders", "labels", "tests", "warning"),
    [
        ("a a/batch2 a/batch2/deeper b", "a a a b", 0, ""),
        ("train/a train/b valid/b", "a b b", 1, ""),
        ("Training/a Validation/b Validation/b/late", "a b b", 2, ""),
        ("test/c train/a val/b", "a b c", 1, ""),
        ("a b valid/a", "a b a", 1, ""),
        ("car train", "car train", 0, ""),
        ("invalid invalid/batch valid/batch", "invalid invalid valid", 0, ""),
        ("extra/a test train/a val/b", "a b", 1, "Skipped 2 files"),
        ("2024/a 2025/a", "2024 2025", 0, "if the classes are '2024', '2025'"),
    ],
)
def test_folders_name_classes_and_splits(folders, labels, tests, warning, save, tmp_path, caplog):
    for folder in folders.split():
        save(f"{folder}/0.png")
    found = examples(tmp_path)
    assert (found.labels, found.test_count) == (labels.split(), tests)
    assert warning in caplog.text if warning else not caplog.text


def test_linked_folders_are_followed_but_not_in_circles(save, tmp_path):
    save("store/0.png")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").symlink_to(tmp_path / "store")
    (tmp_path / "store/up").symlink_to(tmp_path / "data")
    assert examples(tmp_path / "data").features.ids == ["a/0.png"]
