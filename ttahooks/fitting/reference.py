"""`fit_reference`: one pass of a model over its source data."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

from ttahooks.api import adapt
from ttahooks.errors import AdaptationError, check_count
from ttahooks.estimators.reference import Reference
from ttahooks.fitting.recorder import ReferenceRecorder, ReferenceSums
from ttahooks.outputs.locating import OutputLocator, locate
from ttahooks.protocol.context import Normalization
from ttahooks.runtime.batches import call_on, split_batch
from ttahooks.runtime.datasets import batches_of, count_batches, pair_columns
from ttahooks.runtime.inputs import InputLocator
from ttahooks.runtime.randomness import borrowed_generators
from ttahooks.runtime.weights import device_of


def fit_reference(
    model: nn.Module,
    data: Any,
    *,
    batch_size: int | None = None,
    normalize: Normalization | None = None,
    inputs: InputLocator = None,
    logits: OutputLocator = None,
    output: str | None = None,
    multilabel: bool = False,
    progress: bool = True,
) -> Reference:
    """Measure the model on data like its training data, for `adapt(..., reference=)`.

    A few hundred images are enough. It takes one pass in eval mode, in memory that does not grow with the data, and
    leaves the model as it was. Without labels, a classifier's own predictions stand in for them.

    Example:
        ```python
        reference = ttahooks.fit_reference(model, (images, labels))
        with ttahooks.adapt(model, "lite", reference=reference):
            logits = model(images)
        ```

    Args:
        model: The unadapted model, with the weights and the precision in which it will be adapted.
        data: A tensor, an `(images, labels)` pair, a dataset or a loader, without training augmentation.
        batch_size: For tensors and datasets. By default 50, or fewer if the images are larger than 224 × 224.
        normalize: As for `adapt`.
        inputs: As for `adapt`.
        logits: As for `adapt`.
        output: As for `adapt`.
        multilabel: As for `adapt`.
        progress: Whether to show a progress bar.

    Raises:
        AdaptationError: If there are under two samples, or the labels do not fit the class scores.
    """
    check_count("batch_size", batch_size, optional=True)
    options: dict[str, Any] = {"normalize": normalize, "inputs": inputs, "logits": logits, "output": output}
    sums, options = ReferenceSums(), options | {"multilabel": multilabel, "guard": False}
    with borrowed_generators(0, device_of(model)):  # A loader may shuffle.
        loader = _build_loader(data, batch_size)
        total = count_batches(loader) or math.inf
        batches = iter(tqdm(loader, "Fitting a reference", total, leave=False, unit="batch", disable=not progress))
        if (first := next(batches, None)) is None:
            raise AdaptationError("fit_reference got no samples: pass a few hundred like the model's training data.")
        with adapt(model, [ReferenceRecorder(sums)], **options) as adaptation:
            first_output = _record_batch(model, first, sums)
        if output is None and not sums.task.scores and _predicts_labels(locate(logits, first_output), sums.labels):
            sums, batches = ReferenceSums(), chain([first], batches)
            adaptation = adapt(model, [ReferenceRecorder(sums, needs_scores=True)], **options)
        if (second := next(batches, None)) is not None:
            with adaptation:
                for batch in chain([second], batches):
                    _record_batch(model, batch, sums)
    return sums.build_reference(adaptation._setup.list_model_digests()[0])


def _record_batch(model: nn.Module, batch: Any, sums: ReferenceSums) -> Any:
    arguments, sums.labels = split_batch(batch, model)
    return call_on(model, arguments)


def _predicts_labels(found: tuple[Any, Tensor] | None, labels: Any) -> bool:
    """Whether an output's largest channel is mostly the label, which shows class scores where its values did not."""
    if found is None or not isinstance(labels, Tensor) or labels.is_floating_point() or found[1].ndim < 2:
        return False
    classes = found[1].argmax(1).cpu()
    return (
        found[1].shape[1] > 1 and classes.shape == labels.shape and bool((classes == labels.cpu()).float().mean() > 0.6)
    )


def _build_loader(data: Any, batch_size: int | None) -> Iterable[Any]:
    loader = batches_of(TensorDataset(data) if isinstance(data, Tensor) else pair_columns("data", data), batch_size)
    if not isinstance(loader, Iterable) or isinstance(loader, str):
        raise AdaptationError(
            f"fit_reference cannot read a {type(data).__name__}: pass a tensor, an (images, labels) pair, "
            "a dataset or a loader."
        )
    return loader
