"""Every tuned value of the search. Distances are those of `Moments.gaps`, and scores lie between 0 and about 1."""

# The score of one sample. `python -m benchmarks.policy` varies these and the next group, for each model.
CONFIDENCE_WEIGHT, PEAK_WEIGHT, CONSENSUS_WEIGHT, DISAGREEMENT_WEIGHT = 0.4, 0.35, 0.2, -0.04
ATYPICALITY_WEIGHT = -0.06  # With a reference: per nat of the head input's squared distance from its class's mean.

# When a candidate replaces the source.
MIN_SCORE_GAIN = 0.02  # Score.
MIN_ALIGNED_SCORE_GAIN = 0.005  # With a reference, which shows that there is a shift to correct.
MARGIN_STANDARD_ERRORS = 2.0  # For many samples.
FEW_SAMPLES = 10  # The margin is doubled at so many, since the best of many small-sample means is often chance.
PROVISIONAL_STANDARD_ERRORS = 1.5  # Under a clear shift, for a decision on fewer than `MIN_DECISION_SAMPLES`.
MAX_DISTANCE_RATIO = 2.0  # A candidate's distance in the first stage, to the source's.
# When the source has collapsed under a shift, so that its confidence means nothing.
# The ratio is that of its mean logits, and of a candidate's spread, to its spread. The weight is in score per nat.
COLLAPSE_SPREAD_RATIO, SPREAD_WEIGHT = 2.5, 0.2
COLLAPSE_DISTANCE = 0.45  # Of the first half of the layers. Under it, a run of one class looks the same.

# The candidates.
EARLY_DEPTH = 1 / 3  # Fraction of the BatchNorm layers.
CENTERING = 0.5  # Fraction of the mean logits. The rest may be the label distribution.
DEFAULT_BLEND_WEIGHT = (
    0.25  # Twice that under `FEW_LAYERS`: each layer removes this fraction of what is left of a shift.
)
FEW_LAYERS = 8
PRIOR_BLEND_WEIGHT = 0.5  # Towards a reference under the source's class prior.
EXPANDED_FILTER_COUNT = 2  # The best filters, which are tried with other statistics too.

# The schedule, in effective samples.
MIN_ROUND_SAMPLES = 8
MIN_DECISION_SAMPLES = 32  # Before so many, the previous correction stays unless another is shown to be better.
MAX_SEARCH_SAMPLES = 128
CONVERGED_SAMPLES = 192  # Statistics of so many are held fixed, and only refreshed.
SIGNAL_INTERVAL_CALLS = 4  # Imbalance and the mean logits of a converged, balanced stream are measured so seldom.
REVIEW_INTERVAL_SAMPLES = 4096  # The search is repeated after so many without a change.
SURVIVOR_COUNTS = {16: 10, 32: 6, 64: 4, MAX_SEARCH_SAMPLES: 3}  # Candidates that stay before so many samples.

# When the BatchNorm statistics show a shift.
MIN_SEARCH_DISTANCE, MIN_SEARCH_EARLY_DISTANCE = 0.02, 0.015  # Of all layers and of the first half, for classifiers.
SHIFT_DISTANCE = 0.03  # It is twice that where no proxy score checks the correction.
SINGLE_IMAGE_DISTANCE = 0.6  # Of the first half of the layers, where one image gives no estimate of the noise.
CLASS_MIX_DISTANCE = 0.1  # Of the first half of the layers: under it, a few classes may be the cause.
MIN_VECTOR_DISTANCE = 0.2  # Of the same: under it, a vector output that has no score is not corrected.

# When the model was trained with frozen BatchNorm.
# Distance of all layers to that of the first stage. The limit is higher where a better score checks the correction.
MAX_DEPTH_RATIOS = {"classes": 8.0, "maps": 4.0, "detections": 4.0, "dense": 2.5, "vectors": 2.5}
MAX_SPREAD_RATIO = 2.0  # Spread of the logits under test-time statistics in all layers, to that in the early ones.

# Recipes that use each batch's own statistics. The ratios compare mutual information.
MIN_BATCH_SIZE_FOR_STATISTICS = 32  # From so many samples on, a batch is trusted to describe its domain.
RUNNING_INFORMATION_RATIO = 0.99  # The running statistics win from this ratio on.
FULL_INFORMATION_RATIO = 1.04  # The batch's alone replace an even blend from this one on.
INFORMATION_TOLERANCE = 0.03  # A result that so large a relative error would change needs more samples.
REDUCED_LR_SCALE = 0.1  # Factor on the learning rate while the stream has little to teach.

# Labels.
LABEL_SCORE_SCALE = 1 / 3  # Score for each nat of log-likelihood.
UNLABELLED_SCORE_LABELS = 6  # The score without labels counts as so many labels. Fewer labels decide nothing.
MAX_SELECTION_LABELS = 96  # After so many, the candidates are no longer scored.
FINALIST_COUNT = 3  # The best candidates, which labels score beside those without a filter.

# Outputs without class scores for whole samples.
DISTANCE_COST = 3.0  # Nats of the proxy score for each unit of distance.
FILTER_MARGIN = 0.1  # Fraction of the unfiltered proxy score and distance that a filter must win by.
MAPS_DISTANCE_MARGIN = 0.3  # The same for the distance, on maps, which any smoothing makes look more confident.
BLEND_MARGIN = 0.1  # Fraction of the proxy score by which the running statistics must win. Twice that on maps.
FULL_BLEND_MARGIN = 0.3  # The same for test-time statistics alone, which even out a map's classes.
