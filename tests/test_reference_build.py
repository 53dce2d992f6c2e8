"""The command that builds the reference data, on tiny downloads in the published layouts."""

import json

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from ttahooks.evaluation.readers import CORRUPTIONS

from benchmarks import reference
from benchmarks.reference.build import main


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv(reference.VARIABLE, str(tmp_path / "built"))
    return lambda part, source=tmp_path: main([str(tmp_path / "built"), f"--{part}", str(source)])


def write(path, value, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (40, 20), (value,) * 3 if mode == "RGB" else value).save(path)


def test_cifar(build, tmp_path):
    for name in ("test_batch", "data_batch_1"):
        np.uint8([7, *[255] * 1024, *[0] * 2048]).tofile(tmp_path / f"{name}.bin")
    np.save(tmp_path / "labels.npy", np.arange(10))
    for name in CORRUPTIONS:
        np.save(tmp_path / f"{name}.npy", np.arange(10, dtype=np.uint8).repeat(3072).reshape(10, 32, 32, 3))
    build("cifar10"), build("cifar10c")
    images, labels = reference.cifar10_clean()
    assert images.mean((0, 2, 3)).tolist() == [1, 0, 0] and labels.tolist() == [7]
    images, labels = reference.cifar10c()["fog"]
    assert (255 * images[:, 0, 0, 0]).round().tolist() == labels.tolist() and set(labels.tolist()) == {8, 9}


def test_imagenet_and_camvid(build, tmp_path):
    for label in range(3):
        write(tmp_path / f"imagenet/n0{label}/a.png", label)
    for split, name in (("val", "0016E5_1"), ("train", "0001TP_1"), ("test", "0001TP_2")):
        write(tmp_path / f"{split}/{name}.png", 9)
        write(tmp_path / f"{split}annot/{name}.png", 4, "L")
    build("imagenet", tmp_path / "imagenet"), build("camvid")
    images, labels = reference.imagenet()
    assert images.shape == (3, 3, 224, 224) and (255 * images[:, 0, 0, 0]).round().tolist() == labels.tolist()
    assert [reference.camvid(time)[1].shape for time in ("day", "dusk")] == [(1, 20, 40), (2, 20, 40)]


def test_coco_and_volumes(build, tmp_path):
    write(tmp_path / "val2017/a.jpg", 0)
    (tmp_path / "annotations").mkdir()
    box = {"image_id": 1, "bbox": [10, 5, 10, 10], "category_id": 3, "iscrowd": 0}
    index = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [box], "categories": [{"id": 3}]}
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(index))
    for folder, value in (("imagesTr", 900), ("labelsTr", 2)):
        (tmp_path / folder).mkdir()
        nibabel.save(
            nibabel.Nifti1Image(np.full((4, 6, 4), np.float32(value)), np.eye(4)), tmp_path / folder / "a.nii.gz"
        )
    build("coco"), build("hippocampus")
    assert reference.coco()[1][0]["boxes"].tolist() == [[88, 88, 176, 264]]
    volumes, masks = reference.hippocampus()
    assert torch.equal(2 * volumes[:, 0], masks.float()) and masks.sum() == 192


def test_a_checkpoint_and_a_wrong_path(resnet, build, tmp_path):
    torch.save({"state_dict": torch.nn.DataParallel(resnet).state_dict()}, tmp_path / "a.th")
    build("resnet20", tmp_path / "a.th")
    torch.testing.assert_close(reference.CifarResNet().state_dict(), resnet.state_dict())
    with pytest.raises(SystemExit):
        build("cifar10")
