"""The Python in the README, the docs and the docstrings runs, and the docs name all that is public."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import ttahooks

from helpers import digits, trained

ROOT = Path(__file__).parent.parent
TEXTS = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
TEXTS |= {name: inspect.getdoc(getattr(ttahooks, name)) for name in ttahooks.__all__}
BLOCKS = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in TEXTS.items()}


@pytest.mark.usefixtures("offline_wandb")
@pytest.mark.parametrize("name", [name for name in BLOCKS if BLOCKS[name]])
def test_code_runs_and_leaves_a_sound_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The README's block corrupts each image 135 times.
    model, (images, labels) = trained(), (part[1000 : 1016 if name == "README.md" else 1080] for part in digits())
    scope = {
        "__name__": __name__,
        "torch": torch,
        "ttahooks": ttahooks,
        "model": model,
        "images": images,
        "labels": labels,
    }
    scope |= {"loader": DataLoader(TensorDataset(images, labels), 40), "optimizer": torch.optim.SGD(model.parameters())}
    for block in BLOCKS[name]:
        exec(textwrap.dedent(block), scope)
    assert (model.cpu().eval()(images).argmax(1) == labels).float().mean() > 0.8


def test_every_public_name_is_in_the_reference():
    listed = re.findall(r"::: ttahooks\.(\w+)", TEXTS[str(Path("docs/api.md"))])
    assert sorted(listed) == sorted([*ttahooks.__all__, "tools"])


def test_includes_are_whole():
    """The site's build checks an include's path, but takes a misspelt marker for text."""
    markers = [line for text in TEXTS.values() for line in text.splitlines() if re.match(r"\s*-+\s*8\s*<", line)]
    assert markers and all(re.fullmatch(r'--8<-- "(.+)"', line) for line in markers)


@pytest.mark.parametrize("name", ttahooks.Recipe.names())
def test_every_card_lists_its_recipes_pieces(name):
    row = re.search(
        rf"^## {name}\n.*?\| Pieces \|(.*?)\|$", TEXTS[str(Path("docs/recipes.md"))], re.DOTALL | re.MULTILINE
    )
    pieces = ttahooks.Recipe(name, **({"clean": []} if name == "eata" else {})).pieces()
    assert re.findall(r"`([A-Z]\w+)", row[1]) == [type(piece).__name__ for piece in pieces]
