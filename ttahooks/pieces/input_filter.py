"""The piece that applies the decision's input filter."""

from dataclasses import dataclass

from torch import Tensor, nn

from ttahooks.protocol import Capability, Piece, Plan, Step
from ttahooks.tools import Repair, get_repair

MIN_BATCH_SIZE_FOR_SECOND_FILTER = 16
_FILTER_INDICES = {name: float(index) for index, name in enumerate(Repair.names, 1)}
_IDENTITY = nn.Identity()


class _RoutedFilter(nn.Module):
    """Gives each image of one batch its own filter, or none."""

    def __init__(self, filters: list[Repair | None]) -> None:
        super().__init__()
        self.filters = filters

    def forward(self, images: Tensor) -> Tensor:
        result = images.clone()
        for input_filter in filter(None, dict.fromkeys(self.filters)):
            rows = [row for row, each in enumerate(self.filters) if each is input_filter]
            result[rows] = input_filter(images[rows])
        return result


@dataclass(eq=False)
class InputRepair(Piece):
    """Filters the images against noise, blur or low contrast, if the `Controller` finds that this helps.

    With this piece in a recipe, the controller's search includes the eight filters of `ttahooks.tools.Repair`.
    """

    requires = (Capability.STREAM_SIGNALS,)
    provides = (Capability.INPUT_FILTER,)

    def standing(self, plan: Plan) -> None:
        if plan.routing:
            filters = [get_repair(candidate.input_filter, *plan.value_range) for candidate, _ in plan.routing.domains]
            plan.repair = _RoutedFilter([filters[index] for index in plan.routing.indices])
        else:
            plan.repair = get_repair(plan.decision.candidate.input_filter, *plan.value_range)

    def decide(self, step: Step) -> None:
        plan, decision = step.plan, step.plan.decision
        if step.raw.has_pixels:
            self.standing(plan)
            has_own_statistics = step.size >= MIN_BATCH_SIZE_FOR_SECOND_FILTER and not (plan.skewed or plan.routing)
            if decision.second_best_filter and decision.is_shifted and has_own_statistics:
                plan.runner_up = get_repair(decision.second_best_filter, *plan.value_range) or _IDENTITY
        step.call.metrics["filter"] = _FILTER_INDICES.get(decision.candidate.input_filter, 0.0)
