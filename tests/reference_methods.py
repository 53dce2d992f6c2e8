"""CoTTA's baselines and successors as plain loops, written from the papers. They share nothing with ttahooks.

Each takes a CIFAR ResNet and batches, and yields the logits that the method returns.
"""

import copy
import math
from collections import Counter
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.plain import (
    descend,
    entropy,
    norm_parameters,
    soft_cross_entropy,
    sync_with_model,
    with_batch_statistics,
)

E0 = 0.4 * math.log(10)


def student_of(model, *, early_only=False):
    student = with_batch_statistics(model)
    norm_parameters(student)
    if early_only:
        student.layer3.requires_grad_(False)
    return student, [parameter for parameter in student.parameters() if parameter.requires_grad]


def pseudo_label(model, batches, optimizer):
    student, parameters = student_of(model)
    optimizer = optimizer(parameters)
    for images in batches:
        logits = student(images)
        descend(optimizer, F.cross_entropy(logits, logits.argmax(1)))
        yield logits.detach()


def bn_alpha(model, batches):
    def blend(layer, args, _):
        mean = 0.9 * layer.running_mean + 0.1 * args[0].mean((0, 2, 3))
        var = 0.9 * layer.running_var + 0.1 * args[0].var((0, 2, 3))
        return F.batch_norm(args[0], mean, var, layer.weight, layer.bias)

    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(blend)
    with torch.no_grad():
        yield from [model(images) for images in batches]


def eata(model, batches, optimizer, clean=(), strength=0):
    student, parameters = student_of(model)
    source, fisher = [p.detach().clone() for p in parameters], [torch.zeros_like(p) for p in parameters]
    for images in clean:
        logits = student(images)
        gradients = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), parameters)
        fisher = [total + gradient**2 / len(clean) for total, gradient in zip(fisher, gradients, strict=True)]
    optimizer, mean = optimizer(parameters), None
    for images in batches:
        logits = student(images)
        doubt, probabilities = entropy(logits), logits.softmax(1).detach()
        keep = doubt < E0
        if mean is not None:
            keep &= F.cosine_similarity(probabilities, mean[None]) < 0.4
        mean = probabilities[keep].mean(0) if mean is None else 0.9 * mean + 0.1 * probabilities[keep].mean(0)
        penalty = sum((f * (p - s) ** 2).sum() for f, p, s in zip(fisher, parameters, source, strict=True))
        descend(optimizer, (torch.exp(E0 - doubt.detach()) * doubt)[keep].mean() + strength * penalty)
        yield logits.detach()


def rdumb(model, batches, optimizer, every):
    for start in range(0, len(batches), every):
        yield from eata(model, batches[start : start + every], optimizer)


def sar(model, batches, optimizer):
    student, parameters = student_of(model, early_only=True)
    optimizer = optimizer(parameters)
    for images in batches:
        logits = student(images)
        keep = entropy(logits) < E0
        gradients = torch.autograd.grad(entropy(logits)[keep].mean(), parameters)
        length = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        start = [parameter.detach().clone() for parameter in parameters]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.data += 0.05 * gradient / (length + 1e-12)
        second = entropy(student(images))[keep]
        second[second < E0].mean().backward()
        for parameter, value in zip(parameters, start, strict=True):
            parameter.data.copy_(value)
        optimizer.step()
        optimizer.zero_grad()
        yield logits.detach()


def deyo(model, batches, optimizer, shuffled):
    """`shuffled` gives the tile-shuffled survivors of each batch, since no two programs draw alike."""
    student, parameters = student_of(model, early_only=True)
    optimizer = optimizer(parameters)
    for images, tiles in zip(batches, shuffled, strict=True):
        logits = student(images)
        sure = logits[entropy(logits) < 0.5 * math.log(10)]
        with torch.no_grad():
            before, classes = sure.softmax(1).max(1)
            drop = before - student(tiles).softmax(1)[range(len(sure)), classes]
            weight = torch.exp(E0 - entropy(sure)) + drop.exp()
        descend(optimizer, (weight * entropy(sure))[drop > 0.2].mean())
        yield logits.detach()


def roid(model, batches, optimizer, augment, kalman=False):
    def stretch(values):
        return (values - values.min()) / (values.max() - values.min())

    student, parameters = student_of(model)
    source = [parameter.detach().clone() for parameter in parameters]
    optimizer, mean = optimizer(parameters), torch.full((10,), 0.1)
    hidden, variance, noise = source, 0, 0.005 * sum(map(torch.numel, source)) / 38400
    for images in batches:
        logits = student(images)
        with torch.no_grad():
            prior = logits.softmax(1).mean(0)
            diversity = stretch(1 - F.cosine_similarity(logits.softmax(1), mean[None]))
            weight, keep = torch.exp(3 * diversity * stretch(-entropy(logits))), diversity >= diversity.mean()
            mean = 0.9 * mean + 0.1 * prior
        kept, other = logits[keep], student(augment(images[keep]))
        q = kept.softmax(1).clamp(max=0.99)
        ratio = -(q * (q / (1 - q) + 1e-5).log()).sum(1)
        symmetric = 0.5 * soft_cross_entropy(kept, other) + 0.5 * soft_cross_entropy(other, kept)
        descend(optimizer, (weight[keep] * (ratio + symmetric)).sum() / len(images))
        if kalman:
            variance = 0.99**2 * variance + noise
            beta = max(0.89, (1 - noise) / (variance + 1 - noise))
            beta = 1 if beta >= 0.9999 else beta
            variance *= beta
            rows = zip(hidden, source, parameters, strict=True)
            hidden = [beta * (0.99 * h + 0.01 * s) + (1 - beta) * p.detach() for h, s, p in rows]
        for parameter, value in zip(parameters, hidden, strict=True):
            parameter.data.mul_(0.99).add_(0.01 * value)
        smoothing = max(1 / len(images), 0.1) / prior.max()
        yield logits.detach() * (prior + smoothing) / (1 + 10 * smoothing)


def cmf(model, batches, optimizer, augment):
    return roid(model, batches, optimizer, augment, kalman=True)


def features_of(model, batches):
    body = copy.deepcopy(model)
    body.linear = nn.Identity()
    with torch.no_grad():
        return [body(images) for images in batches]


def neo(model, batches):
    centre = 0
    for features in features_of(model, batches):
        centre = 0.9 * centre + 0.1 * features.mean(0)
        yield model.linear(features - centre)


def lame(model, batches):
    for features in features_of(model, batches):
        unit, own = F.normalize(features), model.linear(features).softmax(1)
        distances = (unit[:, None] - unit[None]).norm(dim=2)
        sigma = distances.sort().values[:, min(5, len(unit)) - 1].mean()
        kernel, shares = torch.exp(-(distances**2) / (2 * sigma**2)), own
        for _ in range(100):
            shares = ((own + 1e-10).log() + kernel @ shares).softmax(1)
        yield shares.log()


def t3a(model, batches):
    head, supports = model.linear, {label: [] for label in range(10)}

    def add(features):
        for feature, logits in zip(features, head(features), strict=True):
            kept = supports[int(logits.argmax())]
            kept.append((float(entropy(logits[None])), feature / feature.norm()))
            kept[:] = sorted(kept, key=lambda support: support[0])[:20]

    with torch.no_grad():
        add(head.weight)
        for features in features_of(model, batches):
            add(features)
            sums = [sum((unit for _, unit in kept), 0 * features[0]) for kept in supports.values()]
            yield features @ F.normalize(torch.stack(sums)).T


def memo(model, images, views_of):
    def blend(layer, args, _):
        mean = (16 * layer.running_mean + args[0].detach().mean((0, 2, 3))) / 17
        var = (16 * layer.running_var + args[0].detach().var((0, 2, 3))) / 17
        return F.batch_norm(args[0], mean, var, layer.weight, layer.bias)

    for image in images:
        student = copy.deepcopy(model)
        for layer in student.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_hook(blend)
        mean = student(views_of(image)).softmax(1).mean(0)
        descend(torch.optim.SGD(student.parameters(), 5e-3), -(mean * mean.log()).sum())
        yield student(image[None]).detach()


def robust(model):
    """A copy whose BatchNorm layers follow the stream in training mode."""

    def normalize(layer, features):
        mean, var = layer.running_mean, layer.running_var
        if layer.training:
            mean = 0.95 * mean + 0.05 * features.mean((0, 2, 3))
            var = 0.95 * var + 0.05 * features.var((0, 2, 3), correction=0)
            layer.running_mean, layer.running_var = mean.detach(), var.detach()
        mean, var, weight, bias = (v.view(-1, 1, 1) for v in (mean, var, layer.weight, layer.bias))
        return (features - mean) / (var + layer.eps).sqrt() * weight + bias

    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.forward = normalize.__get__(layer)
    return model


def admit(bank, new):
    def score(item):
        return 1 / (1 + math.exp(-item.age / 64)) + item.doubt / math.log(10)

    counts = Counter(item.label for item in bank)
    if counts[new.label] < 6.4 and len(bank) < 64:
        bank.append(new)
    else:
        rivals = [c for c in counts if counts[c] == max(counts.values())] if counts[new.label] < 6.4 else [new.label]
        worst = max((place for place, item in enumerate(bank) if item.label in rivals), key=lambda i: score(bank[i]))
        if score(bank[worst]) > score(new):
            bank[worst] = new
    for item in bank:
        item.age += 1


def rotta(model, batches, optimizer, augment, decay):
    student, teacher = robust(model).train(), robust(model)
    optimizer, bank, arrivals = optimizer(norm_parameters(student)), [], 0
    for images in batches:
        logits = teacher.eval()(images).detach()
        for image, label, doubt in zip(images, logits.argmax(1).tolist(), entropy(logits).tolist(), strict=True):
            admit(bank, SimpleNamespace(image=image, label=label, doubt=doubt, age=0))
            arrivals += 1
            if arrivals % 64 == 0:
                stored, ages = torch.stack([item.image for item in bank]), torch.tensor([item.age for item in bank])
                losses = soft_cross_entropy(teacher.train()(stored).detach(), student(augment(stored)))
                descend(optimizer, (torch.sigmoid(-ages / 64) * losses).mean())
                sync_with_model(teacher, student, decay)
        yield logits


def symmetric_cross_entropy(target, logits):
    return (soft_cross_entropy(target, logits) + soft_cross_entropy(logits, target)) / 2


def run_with_features(model, images):
    """Return the logits and the input of the last linear layer."""
    inputs = []
    with model.linear.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        return model(images), inputs[0]


def group_features(model, source_data):
    features = run_with_features(model, source_data[0])[1].detach()
    return [features[source_data[1] == label] for label in range(10)]


def rmt(model, batches, optimizer, augment, decay, source_data, projection):
    prototypes = torch.stack([each.mean(0) for each in group_features(model, source_data)])
    student, teacher = with_batch_statistics(model).requires_grad_(), with_batch_statistics(model)
    head = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128)).to(prototypes)
    for parameter, values in zip(head.parameters(), projection, strict=True):
        parameter.data = values.clone()
    optimizer = optimizer([*student.parameters(), *head.parameters()])
    for images in batches:
        (logits, features), (augmented_logits, augmented) = (
            run_with_features(student, x) for x in (images, augment(images))
        )
        target, size = teacher(images).detach(), len(images)
        nearest = prototypes[F.cosine_similarity(features[:, None], prototypes, dim=2).argmax(1)]
        vectors, terms = F.normalize(head(torch.cat([features, augmented, nearest]))), []
        for index, row in enumerate(vectors @ vectors.T / 0.1):
            normalizer = torch.cat([row[:index], row[index + 1 :]]).logsumexp(0)
            terms += [normalizer - row[(index + offset) % (3 * size)] for offset in (size, 2 * size)]
        self_training = (
            symmetric_cross_entropy(target, logits) + symmetric_cross_entropy(target, augmented_logits)
        ) / 2
        descend(optimizer, self_training.mean() + torch.stack(terms).mean())
        sync_with_model(teacher, student, decay)
        yield logits.detach() + target


def petta(model, batches, optimizer, augment, decay, source_data):
    by_class = group_features(model, source_data)
    means, student, teacher, source = [each.mean(0) for each in by_class], *(robust(model) for _ in range(3))
    parameters, bank = norm_parameters(student.train()), []
    optimizer, initial = optimizer(parameters), [parameter.detach().clone() for parameter in parameters]
    for images in batches:
        logits, features = (each.detach() for each in run_with_features(teacher.eval(), images))
        labels, divergences = logits.argmax(1), []
        for label in labels.unique():
            distance = ((means[label] - by_class[label].mean(0)) ** 2 / (by_class[label].var(0) + 1e-6)).mean()
            divergences.append(1 - math.exp(-distance))
            means[label] = 0.95 * means[label] + 0.05 * features[labels == label].mean(0)
        gamma = sum(divergences) / len(divergences)
        for image, label, doubt in zip(images, labels.tolist(), entropy(logits).tolist(), strict=True):
            admit(bank, SimpleNamespace(image=image, label=label, doubt=doubt, age=0))
        stored = torch.stack([item.image for item in bank])
        target, anchor = teacher.train()(stored).detach(), source.train()(stored).detach()
        clean, augmented = student(stored), student(augment(stored))
        loss = (symmetric_cross_entropy(target, clean) + symmetric_cross_entropy(target, augmented)) / 2
        cosines = [F.cosine_similarity(now, first, 0) for now, first in zip(parameters, initial, strict=True)]
        descend(
            optimizer, (loss + soft_cross_entropy(anchor, augmented)).mean() - 10 * gamma * torch.stack(cosines).mean()
        )
        sync_with_model(teacher, student, 1 - (1 - decay) * (1 - gamma))
        yield logits
