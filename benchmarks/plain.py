"""TENT and CoTTA as plain eager loops that follow the papers' code. They share nothing with ttahooks."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def with_batch_statistics(model):
    """An eval-mode copy whose BatchNorm layers use the batch."""
    model = copy.deepcopy(model).eval()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.running_mean = layer.running_var = None
    return model


def norm_parameters(model):
    """Leave only the normalisation layers trainable, and return their parameters."""
    model.requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm):
            layer.requires_grad_(True)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def soft_cross_entropy(target, logits):
    return -(target.softmax(1) * logits.log_softmax(1)).sum(1)


def descend(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def sync_with_model(teacher, student, decay):
    for average, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
        average.copy_(decay * average + (1 - decay) * parameter)


class Tent:
    def __init__(self, model, optimizer=torch.optim.Adam):
        self.student = with_batch_statistics(model)
        self.optimizer = optimizer(norm_parameters(self.student))

    def __call__(self, images):
        logits = self.student(images)
        descend(self.optimizer, entropy(logits).mean())
        return logits.detach()


class Cotta:
    """Views are drawn only when the gate opens."""

    prepare = staticmethod(with_batch_statistics)

    def __init__(self, model, augment, *, threshold, optimizer=torch.optim.Adam, views=32, decay=0.999, restore=0.01):
        self.student, self.teacher, self.anchor = (self.prepare(model) for _ in range(3))
        self.optimizer = optimizer(self.student.parameters())
        self.augment, self.threshold, self.views, self.decay, self.restore = augment, threshold, views, decay, restore

    def __call__(self, images):
        logits = self.student(images)
        with torch.no_grad():
            target = self.target(images)
        descend(self.optimizer, self.loss(target, logits))
        sync_with_model(self.teacher, self.student, self.decay)
        with torch.no_grad():
            for parameter, source in zip(self.student.parameters(), self.anchor.parameters(), strict=True):
                parameter.copy_(torch.where(torch.rand_like(parameter) < self.restore, source, parameter))
        return target

    def target(self, images):
        if self.anchor(images).softmax(1).amax(1).mean() >= self.threshold:
            return self.teacher(images)
        return torch.stack([self.teacher(self.augment(images)) for _ in range(self.views)]).mean(0)

    def loss(self, target, logits):
        if logits.shape[1] == 1000:
            return (soft_cross_entropy(target, logits) + soft_cross_entropy(logits, target)).mean() / 2
        return soft_cross_entropy(target, logits).mean()


class DenseCotta(Cotta):
    """Returns probabilities. The sides of its views are rounded to `multiple`."""

    prepare = staticmethod(lambda model: copy.deepcopy(model).eval())

    def __init__(self, model, *, multiple=1, threshold=0.69, **options):
        super().__init__(model, None, threshold=threshold, **options)
        self.multiple = multiple

    def target(self, images):
        size, views = images.shape[-2:], {}
        for scale in (0.5, 0.75, 1, 1.25, 1.5, 1.75, 2):
            scaled = F.interpolate(
                images, [self.multiple * round(s * scale / self.multiple) for s in size], mode="bilinear"
            )
            views[scale, "plain"] = F.interpolate(self.teacher(scaled), size, mode="bilinear").softmax(1)
            mirrored = F.interpolate(self.teacher(scaled.flip(3)), size, mode="bilinear")
            views[scale, "mirrored"] = mirrored.softmax(1).flip(3)
        confident = self.anchor(images).softmax(1).amax(1, keepdim=True) > self.threshold
        return torch.where(confident, views[1, "plain"], sum(views.values()) / len(views))

    def loss(self, target, logits):
        return F.cross_entropy(logits, target.max(1).indices)
