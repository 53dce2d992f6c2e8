"""Every named recipe: a function from the task and the options to pieces.

A function that takes `training` has the options `params`, `lr`, `optimizer`, `episodic` and `updates`.
"""

from collections.abc import Callable
from typing import Any

from ttahooks.control.controller import Controller
from ttahooks.pieces.balance import BalancedStats
from ttahooks.pieces.budget import BudgetedPseudoLabel
from ttahooks.pieces.centering import Centring
from ttahooks.pieces.ensemble import ViewEnsemble
from ttahooks.pieces.filters import DiversityWeight, EntropyFilter, EntropyWeight, RedundancyFilter, ShuffleFilter
from ttahooks.pieces.fisher import FisherPenalty
from ttahooks.pieces.head_correction import HeadCorrection
from ttahooks.pieces.heads import ClassTemplates, LaplacianSmoothing, RecentreFeatures
from ttahooks.pieces.information import Information
from ttahooks.pieces.input_filter import InputRepair
from ttahooks.pieces.losses import Consistency, Entropy, LikelihoodRatio, PseudoLabel, ViewConsistency
from ttahooks.pieces.marginal import ImageEpisodes, MarginalEntropy
from ttahooks.pieces.memory import ClassBalancedMemory
from ttahooks.pieces.optimization import SharpnessAware
from ttahooks.pieces.prior import PriorCorrection
from ttahooks.pieces.prototypes import PersistentTeacher, PrototypeContrast, StudentTeacherSum
from ttahooks.pieces.pseudo_labels import AugmentedPseudoLabel, Gate
from ttahooks.pieces.restoration import KalmanPull, LowLossReset, PeriodicReset, PullToSource, StochasticRestore
from ttahooks.pieces.statistics import BatchStats, RunningStats
from ttahooks.pieces.stream_statistics import SettledStats
from ttahooks.pieces.teacher import EMATeacher
from ttahooks.protocol import Piece, Task
from ttahooks.recipes.defaults import Training
from ttahooks.tools import Augment, nearest


def source(task: Task) -> list[Piece]:
    """The model as it is, in eval mode."""
    return []


def bn(task: Task) -> list[Piece]:
    """Batch statistics, and no learning."""
    return [BatchStats()]


def bn_alpha(task: Task, *, share: float = 0.1) -> list[Piece]:
    """Schneider et al., NeurIPS 2020."""
    return [BatchStats(share)]


def tent(task: Task, training: Training) -> list[Piece]:
    """Wang et al., ICLR 2021."""
    return [training.selector("norm"), BatchStats(), Entropy(), training.published(task)]


def pseudo_label(task: Task, training: Training) -> list[Piece]:
    """Self-training on hard labels, a baseline of the CoTTA paper."""
    return [training.selector("norm"), BatchStats(), PseudoLabel(), training.published(task)]


def cotta(
    task: Task,
    training: Training,
    *,
    decay: float = 0.999,
    restore: float | None = None,
    threshold: float | None = None,
    gate: Gate | None = None,
    views: int | None = None,
    augment: Augment | None = None,
) -> list[Piece]:
    """Wang et al., CVPR 2022."""
    published_restore = 0.01 if task.dense else nearest(task, cifar=0.01, imagenet=0.001)
    return [
        training.selector("all"),
        *([] if task.dense else [BatchStats()]),
        EMATeacher(decay),
        AugmentedPseudoLabel(views=views, threshold=threshold, gate=gate, augment=augment),
        Consistency(),
        training.published(task, imagenet_lr=0.01),
        StochasticRestore(published_restore if restore is None else restore),
    ]


def cotta_fast(
    task: Task,
    training: Training,
    *,
    decay: float = 0.995,
    restore: float | None = None,
    threshold: float | None = None,
    gate: Gate | None = None,
    views: float | None = None,
) -> list[Piece]:
    """CoTTA on a small budget of views."""
    if task.dense:
        return cotta(
            task, training, decay=decay, restore=restore, threshold=threshold, gate=gate, views=int(views or 4)
        )
    budget = BudgetedPseudoLabel(views=1.25 if views is None else views, threshold=threshold, gate=gate or "batch")
    swaps: dict[type[Piece], Piece] = {BatchStats: BalancedStats(), AugmentedPseudoLabel: budget}
    return [swaps.get(type(piece), piece) for piece in cotta(task, training, decay=decay, restore=restore)]


def eta(task: Task, training: Training) -> list[Piece]:
    """Niu et al., ICML 2022, without the Fisher term."""
    return [
        training.selector("norm"),
        BatchStats(),
        EntropyFilter(),
        RedundancyFilter(),
        EntropyWeight(),
        Entropy(),
        training.published(task, imagenet_method="sgd"),
    ]


def eata(task: Task, training: Training, *, clean: Any = None) -> list[Piece]:
    """Niu et al., ICML 2022."""
    return [*eta(task, training), FisherPenalty(clean)]


def rdumb(task: Task, training: Training, *, every: int = 1000) -> list[Piece]:
    """Press et al., NeurIPS 2023."""
    return [*eta(task, training), PeriodicReset(every)]


def sar(task: Task, training: Training) -> list[Piece]:
    """Niu et al., ICLR 2023."""
    return [
        training.selector("norm", exclude="last_stage"),
        BatchStats(),
        EntropyFilter(),
        Entropy(),
        SharpnessAware(),
        training.optimize("sgd", nearest(task, cifar=1e-3, imagenet=2.5e-4)),
        LowLossReset(),
    ]


def deyo(task: Task, training: Training) -> list[Piece]:
    """Lee et al., ICLR 2024."""
    return [
        training.selector("norm", exclude="last_stage"),
        BatchStats(),
        EntropyFilter(0.5),
        ShuffleFilter(),
        Entropy(),
        training.published(task),
    ]


def roid(task: Task, training: Training, *, augment: Augment | None = None) -> list[Piece]:
    """Marsden et al., WACV 2024."""
    return [
        training.selector("norm"),
        BatchStats(),
        DiversityWeight(),
        LikelihoodRatio(),
        ViewConsistency(augment),
        training.published(task),
        PullToSource(0.01),
        PriorCorrection(),
    ]


def cmf(task: Task, training: Training, *, augment: Augment | None = None) -> list[Piece]:
    """Lee and Chang, ICLR 2024."""
    return [KalmanPull() if type(piece) is PullToSource else piece for piece in roid(task, training, augment=augment)]


def memo(task: Task, training: Training, *, views: int | None = None, augment: Augment | None = None) -> list[Piece]:
    """Zhang et al., NeurIPS 2022."""
    return [
        training.selector("all"),
        BatchStats(1 / 17),
        ImageEpisodes(views=views, augment=augment),
        MarginalEntropy(),
        training.optimize("plain", nearest(task, cifar=5e-3, imagenet=2.5e-4)),
    ]


def neo(task: Task) -> list[Piece]:
    """Murphy et al., 2025: the continual variant."""
    return [RecentreFeatures()]


def lame(task: Task) -> list[Piece]:
    """Boudiaf et al., CVPR 2022."""
    return [LaplacianSmoothing()]


def t3a(task: Task, *, supports: int = 20) -> list[Piece]:
    """Iwasawa and Matsuo, NeurIPS 2021."""
    return [ClassTemplates(supports=supports)]


def rotta(task: Task, training: Training, *, decay: float = 0.999, augment: Augment | None = None) -> list[Piece]:
    """Yuan et al., CVPR 2023."""
    return [
        training.selector("norm"),
        RunningStats(),
        EMATeacher(decay),
        ClassBalancedMemory(),
        Consistency("soft", augmented=True, augment=augment),
        training.optimize("adam", 1e-3),
    ]


def rmt(task: Task, training: Training, *, decay: float = 0.999, augment: Augment | None = None) -> list[Piece]:
    """Döbler et al., CVPR 2023, without source replay."""
    return [
        training.selector("all"),
        BatchStats(),
        EMATeacher(decay),
        Consistency("symmetric", strength=0.5),
        Consistency("symmetric", augmented=True, augment=augment, strength=0.5),
        PrototypeContrast(augment=augment),
        training.published(task, imagenet_lr=0.01),
        StudentTeacherSum(),
    ]


def petta(task: Task, training: Training, *, decay: float = 0.999, augment: Augment | None = None) -> list[Piece]:
    """Hoang et al., NeurIPS 2024."""
    symmetric = [Consistency("symmetric", augmented=each, augment=augment, strength=0.5) for each in (False, True)]
    return [
        training.selector("norm"),
        RunningStats(include_source=True),
        PersistentTeacher(decay),
        ClassBalancedMemory(every=None, age_weighted=False),
        *nearest(task, cifar=symmetric, imagenet=[Consistency("soft", augmented=True, augment=augment)]),
        Consistency("soft", augmented=True, augment=augment, from_source=True),
        training.optimize("adam", 1e-3),
    ]


def lite(task: Task) -> list[Piece]:
    """A filter for the images and statistics that settle, or centred logits: one pass, and no gradients."""
    return [Controller(frugal=True), InputRepair(), SettledStats(), Centring(), HeadCorrection()]


def auto(task: Task, training: Training, *, views: int = 3, augment: Augment | None = None) -> list[Piece]:
    """`lite`, with a few views and slow learning wherever the output is class scores and the stream is shifted."""
    if not task.scores:
        return lite(task)
    return [
        *lite(task),
        ViewEnsemble(views, alter="shift", augment=augment),
        training.selector("norm"),
        Information(sparing=training == Training()),
        training.optimize("adam", 2.5e-5 if task.dense else 2e-3),
        PullToSource(0.03),
    ]


CATALOG: dict[str, Callable[..., list[Piece]]] = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (
        auto,
        lite,
        source,
        bn,
        bn_alpha,
        tent,
        pseudo_label,
        cotta,
        cotta_fast,
        eta,
        eata,
        rdumb,
        sar,
        deyo,
        roid,
        cmf,
        rotta,
        petta,
        rmt,
        memo,
        neo,
        lame,
        t3a,
    )
}
