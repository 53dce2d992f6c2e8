"""The verdict on a model's output."""

from dataclasses import dataclass, field

SCORES = ("logits", "probabilities", "log-probabilities")


@dataclass(frozen=True)
class Task:
    """What the model predicts, as far as that could be confirmed.

    Pieces always see class scores as logits, (N, K, ...), with a softmax over dimension 1. A sigmoid becomes two
    classes, so one logit is (N, 2) and L independent labels are (N, 2, L); dense outputs add (H, W) or (D, H, W).

    Attributes:
        classes: K.
        dense: Whether there is a prediction per pixel, voxel or place.
        sigmoids: The number of independent sigmoids, or 0 for a softmax.
        images: Whether the input is one tensor of images or volumes, of which views can be drawn.
        output: `"logits"`, `"probabilities"`, `"log-probabilities"`, `"detections"` or `"other"`.
        exclusive: False if the scores might be independent sigmoids, although nobody said so.
        reason: What the inference rests on.
        is_sequence: Whether the dense predictions are positions of a sequence, which pieces see as (N, K, T).
        is_class_axis_last: Whether the model gives those as (N, T, K).
    """

    classes: int = 10
    dense: bool = False
    sigmoids: int = 0
    images: bool = True
    output: str = "logits"
    exclusive: bool = field(default=True, compare=False)
    reason: str = field(default="", compare=False)
    is_sequence: bool = False
    is_class_axis_last: bool = False

    @property
    def scores(self) -> bool:
        """Whether the output is class scores."""
        return self.output in SCORES

    def __str__(self) -> str:
        classes = f"{self.sigmoids} sigmoids" if self.sigmoids else f"{self.classes} classes"
        unit = " for each position" if self.is_sequence else " for each pixel" if self.dense else ""
        details = f" of {classes}{unit}" if self.scores else ""
        return f"output={self.output!r}{details}" + (f", from {self.reason}" if self.reason else "")
