"""Keep a trained PyTorch model accurate while its inputs drift, without labels or source data."""

from ttahooks.api import adapt, attach
from ttahooks.control.controller import Controller
from ttahooks.engine.adaptation import Adaptation
from ttahooks.engine.attachment import Attachment
from ttahooks.errors import AdaptationError
from ttahooks.estimators.reference import Reference
from ttahooks.evaluation.builders import dirichlet, long_tailed, mixed
from ttahooks.evaluation.comparison import Comparison
from ttahooks.evaluation.corruption import blended, corrupted
from ttahooks.evaluation.evaluate import evaluate
from ttahooks.evaluation.readers import read_acdc, read_cifar_c, read_folders, read_imagenet_c
from ttahooks.evaluation.report import Report, Result
from ttahooks.evaluation.streams import class_sorted, first, gradual
from ttahooks.fitting.reference import fit_reference
from ttahooks.fitting.threshold import calibrate_threshold
from ttahooks.guard import CollapseGuard, MildShiftGuard, SkewGuard, SmallBatchGuard, ViewGuard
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
from ttahooks.pieces.logging import Log, WandbLog
from ttahooks.pieces.losses import Consistency, Entropy, LikelihoodRatio, LwF, PseudoLabel, ViewConsistency
from ttahooks.pieces.marginal import ImageEpisodes, MarginalEntropy
from ttahooks.pieces.memory import ClassBalancedMemory
from ttahooks.pieces.optimization import Optimize, SharpnessAware
from ttahooks.pieces.prior import PriorCorrection
from ttahooks.pieces.prototypes import PersistentTeacher, PrototypeContrast, StudentTeacherSum
from ttahooks.pieces.pseudo_labels import AugmentedPseudoLabel
from ttahooks.pieces.restoration import KalmanPull, LowLossReset, PeriodicReset, PullToSource, StochasticRestore
from ttahooks.pieces.schedule import Episodic, Repeat
from ttahooks.pieces.selection import ParamSelector
from ttahooks.pieces.statistics import BatchStats, RunningStats
from ttahooks.pieces.stream_statistics import SettledStats
from ttahooks.pieces.teacher import EMATeacher
from ttahooks.pieces.temporal import TemporalConsistency
from ttahooks.protocol import (
    Call,
    Candidate,
    Capability,
    Context,
    Correction,
    Decision,
    FixedBlend,
    GraphCache,
    Health,
    Inputs,
    Kind,
    Moments,
    Network,
    Piece,
    Plan,
    Routing,
    Site,
    Step,
    Task,
    Update,
    View,
    Weights,
    repeatable,
    replayable,
)
from ttahooks.recipes.recipe import Recipe
from ttahooks.views.augmentation import Photometric

__all__ = [
    "Adaptation",
    "AdaptationError",
    "Attachment",
    "AugmentedPseudoLabel",
    "BalancedStats",
    "BatchStats",
    "BudgetedPseudoLabel",
    "Call",
    "Candidate",
    "Capability",
    "Centring",
    "ClassBalancedMemory",
    "ClassTemplates",
    "CollapseGuard",
    "Comparison",
    "Consistency",
    "Context",
    "Controller",
    "Correction",
    "Decision",
    "DiversityWeight",
    "EMATeacher",
    "Entropy",
    "EntropyFilter",
    "EntropyWeight",
    "Episodic",
    "FisherPenalty",
    "FixedBlend",
    "GraphCache",
    "HeadCorrection",
    "Health",
    "ImageEpisodes",
    "Information",
    "InputRepair",
    "Inputs",
    "KalmanPull",
    "Kind",
    "LaplacianSmoothing",
    "LikelihoodRatio",
    "Log",
    "LowLossReset",
    "LwF",
    "MarginalEntropy",
    "MildShiftGuard",
    "Moments",
    "Network",
    "Optimize",
    "ParamSelector",
    "PeriodicReset",
    "PersistentTeacher",
    "Photometric",
    "Piece",
    "Plan",
    "PriorCorrection",
    "PrototypeContrast",
    "PseudoLabel",
    "PullToSource",
    "RecentreFeatures",
    "Recipe",
    "RedundancyFilter",
    "Reference",
    "Repeat",
    "Report",
    "Result",
    "Routing",
    "RunningStats",
    "SettledStats",
    "SharpnessAware",
    "ShuffleFilter",
    "Site",
    "SkewGuard",
    "SmallBatchGuard",
    "Step",
    "StochasticRestore",
    "StudentTeacherSum",
    "Task",
    "TemporalConsistency",
    "Update",
    "View",
    "ViewConsistency",
    "ViewEnsemble",
    "ViewGuard",
    "WandbLog",
    "Weights",
    "adapt",
    "attach",
    "blended",
    "calibrate_threshold",
    "class_sorted",
    "corrupted",
    "dirichlet",
    "evaluate",
    "first",
    "fit_reference",
    "gradual",
    "long_tailed",
    "mixed",
    "read_acdc",
    "read_cifar_c",
    "read_folders",
    "read_imagenet_c",
    "repeatable",
    "replayable",
]
