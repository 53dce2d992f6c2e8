"""The readers, on small trees in the published layouts."""

import shutil
import unicodedata
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import ttahooks
from ttahooks import AdaptationError
from ttahooks.evaluation.readers import CORRUPTIONS

from helpers import digits, trained


def write(path, value, mode="RGB", size=(8, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, (value,) * 3 if mode == "RGB" else value).save(path)


def litter(folder):
    for directory in [folder, *(path for path in folder.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._hidden.png", "README.txt", "Thumbs.db"):
            (directory / name).write_text("not an image")
        write(directory / ".ipynb_checkpoints" / "old.png", 0)


def samples(dataset):
    return [(round(255 * image.mean().item()), label) for image, label in dataset]


@pytest.fixture
def cifar(tmp_path):
    np.save(tmp_path / "labels.npy", np.tile([7, 1], 5).astype(np.uint8))
    for name in CORRUPTIONS:
        np.save(tmp_path / f"{name}.npy", np.arange(10, dtype=np.uint8).repeat(32 * 32 * 3).reshape(10, 32, 32, 3))
    (tmp_path / "fog.npy").rename(tmp_path / "fog.NPY")
    litter(tmp_path)
    return tmp_path


def test_cifar_c(cifar):
    stream = ttahooks.read_cifar_c(cifar, severity=3)
    assert list(stream)[::7] == ["gaussian_noise", "snow", "jpeg_compression"]
    assert samples(stream["fog"]) == [(4, 7), (5, 1)]
    assert stream["fog"][0][0].shape == (3, 32, 32)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "is not a whole"),
        (lambda path: path.write_bytes(b""), "is not a whole"),
        (lambda path: np.save(path, np.zeros((10, 3, 32, 32), np.uint8)), "is uint8"),
        (lambda path: np.save(path, np.zeros((10, 32, 32, 3))), "is float64"),
    ],
)
def test_cifar_c_names_the_bad_file(cifar, damage, message):
    damage(cifar / "snow.npy")
    with pytest.raises(AdaptationError, match=f"snow.npy {message}.*expected layout"):
        ttahooks.read_cifar_c(cifar)


def test_imagenet_c(tmp_path):
    for label, wnid in enumerate(["n01440764", "n01443537", "n01484850"]):
        for index in range(6):
            write(tmp_path / "fog" / "2" / wnid / f"val_{index}.JPEG", 100 * label, "L" if index else "RGB")
    litter(tmp_path)
    found = samples(ttahooks.read_imagenet_c(tmp_path, 2, corruptions=["fog"])["fog"])
    assert sorted(found) == [(100 * label, label) for label in range(3) for _ in range(6)] != found
    with pytest.raises(AdaptationError, match=r"gaussian_noise.2 is missing.*<wnid>"):
        ttahooks.read_imagenet_c(tmp_path, 2)


def test_acdc(tmp_path):
    for value, name in ((20, "GP02/GP02_frame_1"), (10, "GP01/GP01_frame_7")):
        write(tmp_path / f"rgb_anon/fog/train/{name}_rgb_anon.png", value)
        write(tmp_path / f"rgb_anon/fog/train_ref/{name}_rgb_ref_anon.png", 0)
        write(tmp_path / f"gt/fog/train/{name}_gt_labelTrainIds.png", value // 10, "L")
        write(tmp_path / f"gt/fog/train/{name}_gt_labelIds.png", 33, "L")
    litter(tmp_path)
    fog = ttahooks.read_acdc(tmp_path, conditions=["fog"], size=(3, 4))["fog"]
    assert [(value, mask.unique().tolist()) for value, mask in samples(fog)] == [(10, [1]), (20, [2])]
    assert (fog[0][0].shape, fog[0][1].shape) == ((3, 3, 4), (6, 8))
    (tmp_path / "gt/fog/train/GP02/GP02_frame_1_gt_labelTrainIds.png").unlink()
    with pytest.raises(AdaptationError, match=r"GP02_frame_1_gt_labelTrainIds.png is missing.*rgb_anon"):
        ttahooks.read_acdc(tmp_path, conditions=["fog"])


def test_a_class_keeps_its_index_in_a_domain_that_lacks_others(tmp_path):
    write(tmp_path / "day/cat/a.PNG", 1)
    write(tmp_path / "day/dog/a.bmp", 2)
    write(tmp_path / "night/dog/a.png", 3 << 8, "I;16")
    litter(tmp_path)
    stream = ttahooks.read_folders(tmp_path)
    assert {name: sorted(samples(data)) for name, data in stream.items()} == {
        "day": [(1, 0), (2, 1)],
        "night": [(3, 1)],
    }
    assert samples(ttahooks.read_folders(tmp_path, domains=["night"])["night"]) == [(3, 1)]
    (tmp_path / "night/dog/a.png").write_text("truncated")
    with pytest.raises(AdaptationError, match=r"a.png is not a readable image"):
        stream["night"][0]


def test_folders_of_frames_and_masks(tmp_path):
    write(tmp_path / "rain/images/a.1.JPG", 50)
    write(tmp_path / "rain/masks/a.1.png", 4, "L")
    image, mask = ttahooks.read_folders(tmp_path)["rain"][0]
    assert image.shape == (3, 6, 8) and mask.eq(4).all()
    write(tmp_path / "rain/masks/a.1.png", 4)
    with pytest.raises(AdaptationError, match="Convert colour masks"):
        ttahooks.read_folders(tmp_path)["rain"][0]


def scored(model, folder, **options):
    return ttahooks.evaluate(model, "source", ttahooks.read_folders(folder, **options)).mean("source")


def test_class_folders_that_may_not_line_up_are_refused(tmp_path):
    model, (images, labels) = trained(), (part[1000:1100] for part in digits())
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (tmp_path / f"field/{label}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(tmp_path / f"field/{label}/{index}.png")
    (tmp_path / "field/annotations").mkdir()
    assert scored(model, tmp_path) < 10
    shutil.rmtree(tmp_path / "field/2")
    with pytest.raises(AdaptationError, match=r"9 class folders.*10 classes.*classes="):
        scored(model, tmp_path)
    assert scored(model, tmp_path, classes=range(10)) < 10
    write(tmp_path / "field/10/a.png", 0)
    with pytest.raises(AdaptationError, match=r"by number.*classes="):
        ttahooks.read_folders(tmp_path)


def test_class_folders_in_another_order_than_the_models_names(tmp_path):
    model = trained(2)
    model.config = SimpleNamespace(id2label={0: "even", 1: "bent"})
    for name in ("even", "bent"):
        write(tmp_path / f"field/{name}/a.png", 0, size=(12, 12))
    with pytest.raises(AdaptationError, match="classes="):
        scored(model, tmp_path)


@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_black_and_white_masks(tmp_path, mode):
    for name, value in (("a", 255), ("b", 0)):
        write(tmp_path / f"field/images/{name}.png", 9)
        write(tmp_path / f"field/Masks/{name}.png", value, mode)
    assert [mask.unique().tolist() for _, mask in ttahooks.read_folders(tmp_path)["field"]] == [[1], [0]]
    write(tmp_path / "field/Masks/b.png", 1, "L")
    assert ttahooks.read_folders(tmp_path)["field"][0][1].max() == (1 if mode == "1" else 255)


def test_deep_images(tmp_path):
    (folder := tmp_path / "field/cat").mkdir(parents=True)
    for name, value in (("a.pgm", np.uint16(16448)), ("b.tif", np.float32(0.25)), ("c.png", np.uint16(16448))):
        Image.fromarray(np.full((4, 4), value)).save(folder / name)
    assert samples(ttahooks.read_folders(tmp_path)["field"]) == [(64, 0)] * 3
    Image.fromarray(np.full((4, 4), np.float32(900))).save(folder / "b.tif")
    with pytest.raises(AdaptationError, match="white is unknown"):
        samples(ttahooks.read_folders(tmp_path)["field"])


def test_every_format_links_and_accents(tmp_path):
    folder = tmp_path / "data/day" / unicodedata.normalize("NFD", "café")
    for name in ("a.gif", "b.jfif", "c.tga", "d.JP2", "e.png"):
        write(folder / name, 0)
    (folder / "e.png").rename(folder / "e")
    write(tmp_path / "shoot/f.png", 0)
    (folder / "shoot").symlink_to(tmp_path / "shoot")
    (tmp_path / "shoot/loop").symlink_to(folder)
    write(tmp_path / "data/night/café/g.png", 0)
    stream = ttahooks.read_folders(tmp_path / "data", classes=["bar", "café"])
    assert [data.targets for data in stream.values()] == [[1] * 6, [1]]
    (folder / "h.HEIC").write_bytes(b"ftypheic")
    with pytest.raises(AdaptationError, match=r"h.HEIC is not a readable image"):
        samples(ttahooks.read_folders(tmp_path / "data")["day"])


def test_numbered_frames_and_shared_names(tmp_path):
    for number in (10, 2, 1):
        write(tmp_path / f"field/images/clip{number}/f{number}.png", number)
        write(tmp_path / f"field/masks/clip{number}/f{number}.png", 1, "L")
    assert [value for value, _ in samples(ttahooks.read_folders(tmp_path)["field"])] == [1, 2, 10]
    write(tmp_path / "field/images/clip1/f1.jpg", 0)
    with pytest.raises(AdaptationError, match="share one name"):
        ttahooks.read_folders(tmp_path)


def read_masks(directory, masks):
    for index, mask in enumerate(masks):
        write(directory / f"field/images/{index}.png", 9, size=mask.size)
        (directory / "field/masks").mkdir(exist_ok=True)
        mask.save(directory / f"field/masks/{index}.png")
    return [mask.flatten().tolist() for _, mask in ttahooks.read_folders(directory)["field"]]


def make_mask(values, palette=None, dtype=np.uint8):
    mask = Image.fromarray(np.array([values], dtype))
    if palette:
        mask.putpalette(
            [channel for color in palette for channel in (color if isinstance(color, tuple) else [color] * 3)]
        )
    return mask


RED, GREEN = (128, 0, 0), (0, 128, 0)
MASKS = {
    "white has index 0": ([make_mask([0, 1], [255, 0]), make_mask([0, 0], [0])], [[1, 0], [0, 0]]),
    "binary in every mode": (
        [make_mask([0, 255]), make_mask([True, False], dtype=bool), make_mask([0, 65535], dtype=np.uint16)],
        [[0, 1], [1, 0], [0, 1]],
    ),
    "class colours": ([make_mask([0, 2], [0, RED, GREEN]), make_mask([1, 0], [0, RED, GREEN])], [[0, 2], [1, 0]]),
    "white is one colour": ([make_mask([0, 1], [0, 255, RED]), make_mask([2, 1], [0, 255, RED])], [[0, 1], [2, 1]]),
    "greys for display": ([make_mask([0, 1, 2], [0, 128, 255])], [[0, 1, 2]]),
    "optimized greys": ([make_mask([0, 1], [0, 3]), make_mask([0, 1], [2, 255])], [[0, 3], [2, 255]]),
    "a black palette": ([make_mask([0, 1, 2], [0, 0, 0])], [[0, 1, 2]]),
    "16-bit indices": ([make_mask([0, 300], dtype=np.uint16)], [[0, 300]]),
}


@pytest.mark.parametrize("name", MASKS)
def test_mask_encodings(tmp_path, name):
    masks, expected = MASKS[name]
    assert read_masks(tmp_path, masks) == expected


def test_palettes_that_disagree_are_rejected(tmp_path):
    with pytest.raises(AdaptationError, match="same palette"):
        read_masks(tmp_path, [make_mask([0, 1], [RED, GREEN]), make_mask([0, 1], [GREEN, RED])])


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_images_keep_every_level(tmp_path, channels, suffix):
    (directory := tmp_path / "field/cat").mkdir(parents=True)
    values = np.arange(30000, 30000 + 96 * channels, dtype=np.uint16).reshape(8, 12, channels)
    cv2.imwrite(str(directory / f"a.{suffix}"), values[..., ::-1])
    image = ttahooks.read_folders(tmp_path)["field"][0][0]
    np.testing.assert_allclose(65535 * image.permute(1, 2, 0), np.broadcast_to(values, (8, 12, 3)), atol=0.01)
    with pytest.raises(AdaptationError, match=r"grey levels.*Omit transform="):
        ttahooks.read_folders(tmp_path, transform=np.array)["field"][0]


@pytest.mark.parametrize(
    "classes",
    [
        ("dog", "bird", "cat"),
        np.array(["dog", "bird", "cat"]),
        np.array([b"dog", b"bird", b"cat"]),
        dict.fromkeys(["dog", "bird", "cat"]).keys(),
        iter(["dog", "bird", "cat"]),
        {"cat": 2, "dog": 0},
        {"cat": "2", "dog": "0"},
        {2: "cat", 0: "dog"},
        {"2": "cat", "0": "dog"},
        ["crane", "crane", "cat"],
    ],
)
def test_every_form_of_classes(tmp_path, classes):
    write(tmp_path / "field/cat/a.png", 0)
    write(tmp_path / "plots/report.png", 0)
    assert ttahooks.read_folders(tmp_path, domains="field", classes=classes)["field"].targets == [2]


@pytest.mark.parametrize("classes", [{"cat", "dog"}, "cat", 2, ["cat", "cat"], {"cat": "feline"}])
def test_classes_without_one_order_are_rejected(tmp_path, classes):
    write(tmp_path / "field/cat/a.png", 0)
    with pytest.raises(AdaptationError, match="classes="):
        ttahooks.read_folders(tmp_path, classes=classes)
