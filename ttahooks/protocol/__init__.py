"""The contract between the engine and the pieces."""

from ttahooks.errors import AdaptationError
from ttahooks.outputs.base import Kind
from ttahooks.outputs.task import Task
from ttahooks.policy.records import Candidate, Decision
from ttahooks.protocol.call import Call
from ttahooks.protocol.capabilities import Capability
from ttahooks.protocol.context import Context
from ttahooks.protocol.health import Health
from ttahooks.protocol.passes import replayable
from ttahooks.protocol.piece import Piece, repeatable
from ttahooks.protocol.records import Correction, Plan, Routing, Update, View
from ttahooks.protocol.step import Step
from ttahooks.replay.cache import GraphCache
from ttahooks.runtime.batchnorm import FixedBlend, Site
from ttahooks.runtime.inputs import Inputs
from ttahooks.runtime.moments import Moments
from ttahooks.runtime.network import Network
from ttahooks.runtime.weights import Weights

__all__ = [
    "AdaptationError",
    "Call",
    "Candidate",
    "Capability",
    "Context",
    "Correction",
    "Decision",
    "FixedBlend",
    "GraphCache",
    "Health",
    "Inputs",
    "Kind",
    "Moments",
    "Network",
    "Piece",
    "Plan",
    "Routing",
    "Site",
    "Step",
    "Task",
    "Update",
    "View",
    "Weights",
    "repeatable",
    "replayable",
]
