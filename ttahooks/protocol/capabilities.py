"""The names by which pieces and the engine tell each other what a recipe can do."""

from enum import StrEnum


class Capability(StrEnum):
    """Entries of `Piece.provides` and `Piece.requires` that the engine or the controller acts on. Each is a string.

    Attributes:
        STREAM_SIGNALS: `step.plan` says whether the stream has changed, is shifted or is class-imbalanced.
        OPTIONAL_LEARNING: The recipe draws views and learns only while a correction applies.
        INPUT_FILTER: A piece applies the decision's input filter.
        STREAM_STATISTICS: A piece applies its normalization statistics.
        CENTERING: A piece applies its centering.
        BALANCED_STATISTICS: Each batch's statistics are blended evenly with the running ones by default.
        RUNNING_STATISTICS: A piece keeps statistics of its own, which no single batch determines.
        IMBALANCE_GUARD: A piece acts on class-imbalanced batches.
        REFERENCE_FITTING: A piece measures every normalization layer.
        REFERENCE: The caller has passed `reference=`.
        RANKS: Several processes adapt together.
        TRAINING_LOOP: The caller has the loss and the optimizer, as under `attach`.
    """

    STREAM_SIGNALS = "evidence"
    OPTIONAL_LEARNING = "optional learning"
    INPUT_FILTER = "repair"
    STREAM_STATISTICS = "statistics"
    CENTERING = "centring"
    BALANCED_STATISTICS = "balanced statistics"
    RUNNING_STATISTICS = "running statistics"
    IMBALANCE_GUARD = "skew"
    REFERENCE_FITTING = "reference fitting"
    REFERENCE = "reference"
    RANKS = "ranks"
    TRAINING_LOOP = "training loop"
