"""What the policy reads, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ttahooks.policy.thresholds import MAX_DEPTH_RATIOS, SHIFT_DISTANCE

NO_FILTER = "none"
Target = Literal["running", "prior", "matched"]


class Candidate(NamedTuple):
    """One way to correct a stream. The default is the source model as it is.

    Attributes:
        input_filter: `"none"`, or one of `Repair.names`.
        blend_weight: The weight of the test-time BatchNorm statistics against the running ones.
        max_depth: The fraction of the BatchNorm layers, in running order, that get it.
        centering: The fraction of the stream's mean logits that is subtracted.
        target: What the layers' inputs are moved towards: the `"running"` statistics, or a reference's, for the
            source's class `"prior"` or `"matched"` to the stream's class mix.
    """

    input_filter: str = NO_FILTER
    blend_weight: float = 0.0
    max_depth: float = 1.0
    centering: float = 0.0
    target: Target = "running"

    @property
    def uncentered(self) -> "Candidate":
        """The candidate whose forward pass this one shares."""
        return self._replace(centering=0.0)


SOURCE = Candidate()


@dataclass(frozen=True)
class SearchSpace:
    """The corrections that the recipe's pieces can apply to this model.

    Attributes:
        output: Class scores for whole samples or for each pixel, detections, or anything else, dense or not.
        input_filters: The names of the filters.
        blend_weight: The default one, or 0 if no statistics can be changed.
        centerings: The fractions that can be subtracted, 0 first.
        has_reference: Whether a reference's statistics can be the target.
        has_class_features: Whether it has class means of the head's input.
        has_running_statistics: Whether the model has any of its own.
        may_be_frozen: False if those still have their initial values, and so were never measured, let alone frozen.
        batch_blend_weight: The weight that the recipe gives each batch's own statistics, or 0 if it uses none.
    """

    output: Literal["classes", "maps", "detections", "dense", "vectors"]
    input_filters: tuple[str, ...] = ()
    blend_weight: float = 0.0
    centerings: tuple[float, ...] = (0.0,)
    has_reference: bool = False
    has_class_features: bool = False
    has_running_statistics: bool = True
    may_be_frozen: bool = True
    batch_blend_weight: float = 0.0


@dataclass(frozen=True)
class Shift:
    """The distances of the source's BatchNorm inputs from its running statistics, or from a reference's.

    Attributes:
        first_stage: Over the first fifth of the layers.
        first_half: Over the first half, less the sampling noise.
        all_layers: Over all of them, less the sampling noise.
        noise: The distance that sampling alone would give.
        image_count: How many images they rest on.
    """

    first_stage: float = 0.0
    first_half: float = 0.0
    all_layers: float = 0.0
    noise: float = 0.0
    image_count: int = 0

    def is_confined_to_later_layers(self, space: SearchSpace) -> bool:
        """A shift enters through the first layers. If the others are far further off, they were frozen in training."""
        return (
            self.first_stage < 2 * SHIFT_DISTANCE
            and self.all_layers > MAX_DEPTH_RATIOS[space.output] * self.first_stage
        )


@dataclass(frozen=True)
class ScoreEvidence:
    """What one candidate of a classifier has shown.

    Attributes:
        sample_count: How many samples it has been scored on.
        score_gain: The mean of its score less the source's.
        standard_error: That mean's.
        spread: The root mean square distance of the latest samples' logits from their mean.
        distance: That of the first stage's inputs from the expected statistics.
        bias: The root mean square of the mean logits.
        mutual_information: The entropy of the mean prediction less the mean entropy.
    """

    sample_count: int = 0
    score_gain: float = 0.0
    standard_error: float = 0.0
    spread: float = 0.0
    distance: float = 0.0
    bias: float = 0.0
    mutual_information: float = 0.0


@dataclass(frozen=True)
class ProxyEvidence:
    """What one candidate has shown for any other output.

    Attributes:
        sample_count: How many samples it has run on.
        proxy_score: The output's own measure of quality: mutual information for maps, confidence for detections.
        distance: That of the layers' inputs from the expected statistics, weighted towards the later layers.
        fragmentation: From 0 for coherent maps to 1 for noise.
        is_fragmented: Whether its maps are amplified noise.
        has_missing_class: Whether a class that occurs without a filter is gone.
    """

    sample_count: int = 0
    proxy_score: float = 0.0
    distance: float = 0.0
    fragmentation: float = 0.0
    is_fragmented: bool = False
    has_missing_class: bool = False


@dataclass(frozen=True)
class LabelEvidence:
    """What one candidate has shown on labelled samples.

    Attributes:
        expected_gain: Its gain in score without labels.
        label_count: The effective number of labels.
        log_likelihood_gain: The sum over those of its log-likelihood less the source's.
    """

    expected_gain: float = 0.0
    label_count: float = 0.0
    log_likelihood_gain: float = 0.0


@dataclass(frozen=True)
class Decision:
    """How the stream is corrected. Pieces apply it, and never change it.

    Attributes:
        candidate: The correction.
        second_best_filter: The best other input filter, which may be `"none"`, if one is known.
        is_shifted: Whether the stream differs from the training data.
        may_be_imbalanced: For outputs that show no classes: whether a few classes could explain the shift.
        has_frozen_statistics: Whether test-time statistics inflate the logits, so that none are used.
        batch_blend_weight: For a recipe that uses each batch's own statistics, the weight that suits them. None until
            there is evidence.
    """

    candidate: Candidate = SOURCE
    second_best_filter: str | None = None
    is_shifted: bool = False
    may_be_imbalanced: bool = False
    has_frozen_statistics: bool = False
    batch_blend_weight: float | None = None


@dataclass(frozen=True)
class Signals[Evidence: (ScoreEvidence, ProxyEvidence)]:
    """All that has been measured since the stream last changed.

    Attributes:
        space: What there is to choose from.
        evidence: For each candidate that is still in the search.
        shift: None if the model has no running statistics.
        sample_count: The effective number of samples in the finished rounds. A dense frame counts as many.
        previous: The decision in force.
    """

    space: SearchSpace
    evidence: Mapping[Candidate, Evidence] = field(default_factory=dict)
    shift: Shift | None = None
    sample_count: int = 0
    previous: Decision = Decision()
