"""What a stream does when ranks adapt together, beside exchanging its updates."""

from ttahooks.engine.communicators import Proposal
from ttahooks.engine.stages import apply_update
from ttahooks.engine.stream import Stream
from ttahooks.errors import AdaptationError
from ttahooks.protocol import Task
from ttahooks.runtime.digest import compute_digest


def ensure(stream: Stream) -> None:
    """Meet the other ranks before the first update."""
    if not stream.setup.team.is_initialized:
        _meet(stream, working=True)


def join(stream: Stream) -> None:
    """Apply the other ranks' updates until they have all run out of batches too."""
    while idle(stream, working=False):
        pass


def idle(stream: Stream, *, working: bool) -> bool:
    """Take part in one exchange with nothing to offer, and tell whether any rank is still at work."""
    team = stream.setup.team
    if not team.is_initialized:
        anyone = _meet(stream, working=working)
        if not team.is_initialized:
            return anyone
    decision = team.exchange(Proposal(working=working), stream.trained)
    apply_update(stream, decision)
    return decision.working


def _select_tasks(tasks: list[Task | None]) -> list[Task]:
    known = [task for task in tasks if task]
    return [task for task in known if task.scores] or known


def _meet(stream: Stream, *, working: bool) -> bool:
    """Agree on the task and the seed. A rank that has had no batch, or no sign of class scores, takes another's."""
    context, team = stream.context, stream.setup.team
    trained = stream.trained if context and context.updates else {}
    weights = compute_digest([dict(stream.setup.model.named_parameters()), trained])
    greetings = team.exchange_handshake((stream.task, context and (context.seed, context.updates), weights, working))
    tasks = _select_tasks([task for task, *_ in greetings])
    if len(set(tasks)) > 1 or len({digest for _, _, digest, _ in greetings}) > 1:
        team.broken = True
        raise AdaptationError("The ranks differ in their weights or their task: load the same checkpoint on each.")
    if tasks:
        team.is_initialized = True
        stream.set_task(tasks[0])
        stream.verdict.state = {}  # Later evidence would reach the ranks at different times.
        assert stream.context
        stream.context.seed, stream.context.updates = next(handshake[1] for handshake in greetings if handshake[1])
    return any(handshake[-1] for handshake in greetings)
