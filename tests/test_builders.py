"""The stream builders."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import ttahooks
from ttahooks import AdaptationError

from helpers import digits, error, pictures, shifted, trained


class IndexDataset(Dataset):
    """Sample i is `(i, i % 10)`, and reading one is counted."""

    def __init__(self, count=1000):
        self.targets, self.read_count = [index % 10 for index in range(count)], 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.read_count += 1
        return index, self.targets[index]


def list_samples(stream):
    return [data[index] for _, data in stream for index in range(len(data))]


@pytest.mark.parametrize("build", [ttahooks.dirichlet, ttahooks.long_tailed, ttahooks.mixed])
def test_builders_are_lazy_and_seeded_and_need_datasets(build):
    data = IndexDataset()
    first, again, other = (build({"a": data, "b": data}, seed=seed) for seed in (0, 0, 1))
    assert data.read_count == 0
    assert list_samples(first) == list_samples(again) != list_samples(other)
    with pytest.raises(AdaptationError, match="pass a dataset"):
        build({"a": DataLoader(data)})


def test_dirichlet_keeps_the_samples_and_correlates_their_labels_by_the_concentration():
    def count_runs(concentration):
        samples = list_samples(ttahooks.dirichlet({"a": IndexDataset()}, concentration))
        assert sorted(index for index, _ in samples) == list(range(1000))
        return 1 + sum(one[1] != other[1] for one, other in pairwise(samples))

    assert count_runs(0.001) <= 12 < count_runs(0.1) < 60 < count_runs(100) <= 100


def test_long_tailed_decays_exponentially_with_the_same_ranks_in_each_domain():
    first, second = ttahooks.long_tailed({"a": IndexDataset(), "b": IndexDataset()}, imbalance_ratio=20)
    counts, other_counts = (Counter(label for _, label in list_samples([each])) for each in (first, second))
    assert counts == other_counts and len(set(list_samples([first]))) == counts.total()
    assert sorted(counts.values(), reverse=True) == [round(100 / 20 ** (rank / 9)) for rank in range(10)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: ttahooks.dirichlet({"a": IndexDataset()}, 0),
        lambda: ttahooks.long_tailed({"a": IndexDataset()}, 0.5),
        lambda: ttahooks.mixed({"a": IndexDataset()}, seed=-1),
        lambda: ttahooks.blended(shifted(4), ["fog"]),
        lambda: ttahooks.dirichlet({"a": (pictures(4), torch.zeros(4, 12, 12))}),
    ],
)
def test_bad_arguments_are_rejected(build):
    with pytest.raises(AdaptationError):
        build()


@pytest.mark.parametrize("seeds", [None, 2])
@pytest.mark.parametrize("rearrange", [list, ttahooks.dirichlet, ttahooks.class_sorted])
@torch.no_grad()
def test_a_mixed_stream_is_scored_by_domain(rearrange, seeds):
    model, stream = trained(), {"clean": tuple(part[1000:1070] for part in digits()), "faded": shifted(90)}
    report = ttahooks.evaluate(
        model, "source", rearrange(ttahooks.mixed(stream)), batch_size=16, seeds=seeds, progress=False
    )
    expected = [(name, len(y), pytest.approx(error(model(x), y), abs=1e-3)) for name, (x, y) in stream.items()]
    assert [(each.domain, each.images, each.value) for each in report.results] == expected * (seeds or 1)


def test_builders_compose_with_corrupted():
    stream = ttahooks.mixed(
        ttahooks.long_tailed(ttahooks.corrupted(shifted(60), corruptions=["contrast", "gaussian_noise"]), 2)
    )
    report = ttahooks.evaluate(trained(), "source", ttahooks.first(stream, 30), seeds=1, progress=False)
    assert {each.domain for each in report.results} == {"contrast", "gaussian_noise"}
    assert sum(each.images for each in report.results) == 30


def test_blended_fades_from_one_corruption_into_the_next():
    data = pictures(1, size=(32, 32)).expand(9, -1, -1, -1), torch.arange(9)
    stream, pure = (
        ttahooks.blended(data, ["contrast", "brightness", "contrast"]),
        ttahooks.corrupted(data, corruptions=["contrast", "brightness"]),
    )
    assert list(stream) == ["contrast to brightness", "brightness to contrast"]
    images, labels = zip(*list_samples(list(stream.items())), strict=True)
    for index, name in ((0, "contrast"), (8, "brightness"), (9, "brightness"), (17, "contrast")):
        torch.testing.assert_close(images[index], pure[name][0][0], atol=0.005, rtol=0)
    means = torch.stack(images[:9]).mean((1, 2, 3))
    assert (means.diff() > 0).all() and sorted(map(int, labels[:9])) == list(range(9))
    report = ttahooks.evaluate(trained(), "source", stream, seeds=2, progress=False)
    assert not any(each.shuffled for each in report.results)
