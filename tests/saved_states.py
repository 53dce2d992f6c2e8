"""Writes every recipe's state after a few steps, with the logits that must follow: python saved_states.py FILE."""

import sys
from contextlib import nullcontext

import torch
from torch import nn

import ttahooks


def ramp(*shape, prime=7919):
    """Scattered values in [-1, 1] that are the same on every machine and torch version."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index * index * prime % 257 - 128) / 128).view(shape)


def start(name, **options):
    blocks = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 6, bias=False)]
    model = nn.Sequential(*blocks, nn.BatchNorm1d(6), nn.Linear(6, 4)).eval()
    for parameter in model.parameters():
        parameter.data = ramp(*parameter.shape) + (parameter.ndim == 1)
    model[-1].weight.data *= 4
    batches = (ramp(120, 3, 4, 4, prime=104729) / 2 + 0.5).split(40)
    options |= {"views": 2} if name == "memo" else {}
    if name in ("rmt", "petta"):
        options["reference"] = ttahooks.fit_reference(model, batches[0], output="logits", progress=False)
    return model, batches, ttahooks.adapt(model, name, **({"clean": batches[0]} if name == "eata" else {}), **options)


def continued(name, state, **options):
    model, batches, tta = start(name, **options)
    tta.load_state_dict(state)
    with tta:
        return torch.cat([model(batch) for batch in batches])[::8].clone()


def record(name):
    model, batches, tta = start(name)
    with tta:
        for batch in (*batches, batches[0][:5]):
            model(batch)
        return tta.state_dict(), torch.cat([model(batch) for batch in batches])[::8].clone()


def build_scenario_model(kind):
    norm = nn.GroupNorm(2, 4) if kind == "group_norm" else nn.BatchNorm2d(4)
    layers = [nn.Conv2d(3, 4, 3, padding=1), norm, nn.Tanh(), *([norm] if kind == "shared layer" else [])]
    head = [nn.Conv2d(4, 3, 1)] if kind == "dense" else [nn.Flatten(), nn.Linear(256, 4)]
    model = nn.Sequential(*layers, *head).eval()
    for parameter in model.parameters():
        parameter.data = ramp(*parameter.shape) / (1 + 3 * (parameter.ndim == 2)) + (parameter.ndim == 1)
    if kind != "group_norm":  # Statistics of images with more contrast than the stream's, so that a filter is chosen.
        norm.running_var, norm.running_mean = torch.var_mean(model[0](ramp(40, 3, 8, 8) / 2 + 0.5).detach(), (0, 2, 3))
    return model


def make_scenario_batches():
    return (ramp(240, 3, 8, 8, prime=104729) / 8 + 0.5).split(40)


# The model, the recipe, its options and the streams' keys.
SCENARIOS = {
    "named streams": ("classifier", "lite", {}, ["door", 7]),
    "dense auto": ("dense", "auto", {}, [None]),
    "dense cotta": ("dense", "cotta", {"views": 2}, [None]),
    "trained auto": ("group_norm", "auto", {"lr": 0.01}, [None]),
}


def start_scenario(name):
    kind, recipe, options, keys = SCENARIOS[name]
    model = build_scenario_model(kind)
    return model, ttahooks.adapt(model, recipe, output="logits", **options), keys


def run_scenario(model, tta, keys, batches):
    """Return some of each stream's logits."""
    outputs = []
    for index, key in enumerate(keys):
        with nullcontext() if key is None else tta.stream(key):
            outputs += [model((batch - 0.5) * (1 + index) + 0.5)[:2].clone() for batch in batches]
    return torch.stack(outputs)


def record_scenario(name):
    (model, tta, keys), batches = start_scenario(name), make_scenario_batches()
    with tta:
        run_scenario(model, tta, keys, batches)
        state = tta.state_dict()
        with tta.paused():
            return state, run_scenario(model, tta, keys, batches[:1])


def start_attachment():
    model = build_scenario_model("classifier")
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return model, optimizer, ttahooks.attach(model, optimizer, [ttahooks.EMATeacher(0.7), ttahooks.StochasticRestore()])


def record_attachment():
    (model, optimizer, tta), batches = start_attachment(), make_scenario_batches()
    with tta:
        for batch in batches[:3]:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), tta.state_dict(), tta.pseudo_labels(batches[0])


class FixedCorrection(ttahooks.Piece):
    def standing(self, plan):
        plan.repair, plan.offset = ttahooks.tools.Repair("median", 0.0, 1.0), torch.arange(4.0)


class LabelledOutput(nn.Sequential):
    def forward(self, images):
        logits = super().forward(images)
        return {"logits": logits, "probabilities": logits.softmax(1)}


def record_snapshots():
    """Return pickled snapshots, each with its output for the first batch."""
    models = {kind: build_scenario_model(kind) for kind in ("classifier", "shared layer")}
    models["derived fields"] = LabelledOutput(*build_scenario_model("classifier")).eval()
    snapshots, batches = {}, make_scenario_batches()
    for name, model in models.items():
        with ttahooks.adapt(model, ttahooks.Recipe("bn").plus(FixedCorrection()), output="logits", guard=False) as tta:
            model(batches[1])
            snapshot = tta.snapshot()
        snapshots[name] = snapshot, snapshot(batches[0])
    return snapshots


if __name__ == "__main__":
    torch.save({name: record(name) for name in ttahooks.Recipe.names()}, sys.argv[1])
