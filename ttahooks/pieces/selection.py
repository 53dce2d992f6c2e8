"""Which parameters are trained."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase

from torch import nn

from ttahooks.protocol import AdaptationError, Capability, Piece
from ttahooks.tools import parameter_group

Rule = str | Callable[[str, nn.Parameter], bool]


@dataclass(eq=False)
class ParamSelector(Piece):
    """Chooses the parameters to train, frozen or not.

    A rule is a group, a shell pattern for the name of a parameter or of a module above it, or a function of
    `(name, parameter)`. The groups are `"all"`, `"norm"` (scale and shift of normalisation layers), `"vectors"`
    (every one-dimensional parameter), `"last_stage"` and `"last_layer"`.

    Example:
        ```python
        ttahooks.ParamSelector(["layer1", "*.bias"], exclude="last_layer")
        ```

    Args:
        include: A rule, or several.
        exclude: Rules for what to leave out again.
    """

    include: Rule | Sequence[Rule] = "norm"
    _: KW_ONLY
    exclude: Rule | Sequence[Rule] = ()

    provides = ("parameters",)
    requires = ("optimizer",)

    def validate(self, model: nn.Module, provided: Collection[str]) -> None:
        super().validate(model, provided)
        if not self.select(model) and Capability.OPTIONAL_LEARNING not in provided:
            raise AdaptationError(
                f"{self!r} selects no parameters of this {type(model).__name__}, so nothing would learn. "
                f"Pass params='all', or a ParamSelector with patterns for names such as {_examples(model)}."
            )

    def select(self, model: nn.Module) -> set[str]:
        return _matches(model, self.include) - _matches(model, self.exclude)


def _matches(model: nn.Module, rules: Rule | Sequence[Rule]) -> set[str]:
    if isinstance(rules, tuple | list):
        return {name for rule in rules for name in _matches(model, rule)}
    parameters = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    if callable(rules):
        return {name for name, parameter in parameters.items() if rules(name, parameter)}
    if (members := parameter_group(model, f"{rules}")) is not None:
        group = {id(parameter) for parameter in members}
        return {name for name, parameter in parameters.items() if id(parameter) in group}
    return _match_pattern(model, parameters, rules)


def _match_pattern(model: nn.Module, parameters: Collection[str], rules: object) -> set[str]:
    names = {name for name in parameters if fnmatchcase(name, f"{rules}") or fnmatchcase(name, f"{rules}.*")}
    if not names:
        raise AdaptationError(
            f"The pattern {rules!r} selects no parameters. Use a group such as 'norm' or 'all', "
            f"or a pattern for names such as {_examples(model)}."
        )
    return names


def _examples(model: nn.Module) -> str:
    return ", ".join([repr(name) for name, _ in model.named_parameters()][:4]) or "none, as it has no parameters"
