"""A model from a hub name or a file."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.transforms import functional as TF

from support.cifar_resnet import cifar_resnet

HELP = (
    "a timm or Hugging Face name or folder; file.py:function, which returns a model that takes RGB in [0, 1]; "
    "a whole model saved with torch.save (only files you trust); or a CIFAR ResNet's .safetensors"
)


@dataclass
class Loaded:
    """A model, and how its input is prepared."""

    model: nn.Module
    normalize: tuple[list[float], list[float]] | None = None
    side: int | None = None

    def __post_init__(self) -> None:
        self.model.eval().to("cuda" if torch.cuda.is_available() else "cpu")

    def transform(self, image: Image.Image) -> Tensor:
        if self.side and image.size != (self.side, self.side):
            image = TF.center_crop(TF.resize(image, self.side), [self.side])
        pixels = TF.to_tensor(image)
        return TF.normalize(pixels, *self.normalize) if self.normalize else pixels


def load_model(name: str, *, dense: bool = False) -> Loaded:
    script, _, function = name.rpartition(":")
    if script.endswith(".py"):
        return Loaded(runpy.run_path(script)[function]())
    suffix = Path(name).suffix.lower()
    if suffix in (".safetensors", ".pt", ".pth", ".th"):
        if not Path(name).is_file():
            raise SystemExit(f"{name} is missing. --model takes {HELP}.")
        saved = load_file(name) if suffix == ".safetensors" else torch.load(name, "cpu", weights_only=False)
        if isinstance(saved, nn.Module):
            return Loaded(saved)
        weights = {key.removeprefix("module."): value for key, value in saved.get("state_dict", saved).items()}
        if "linear.bias" not in weights or len(weights.get("conv1.weight", ())) != 16:
            raise SystemExit(f"{name} holds weights but no architecture: pass file.py:function that builds the model.")
        return Loaded(cifar_resnet(weights))
    if not Path(name).is_dir() and (name.startswith(("timm/", "hf-hub:")) or "/" not in name):
        import timm

        model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
        config = timm.data.resolve_model_data_config(model)
        return Loaded(model, (config["mean"], config["std"]), config["input_size"][-1])
    import transformers

    kind = transformers.AutoModelForSemanticSegmentation if dense else transformers.AutoModelForImageClassification
    model, processor = kind.from_pretrained(name), transformers.AutoImageProcessor.from_pretrained(name)
    side = None if dense else getattr(model.config, "image_size", 224)
    return Loaded(model, (processor.image_mean, processor.image_std), side)
