"""Add a mean teacher and stochastic restore to an ordinary training loop.

A digit classifier is fine-tuned on 30 labelled and 500 unlabelled noisy digits, with gradient accumulation.
"""

import torch
import torch.nn.functional as F

import ttahooks

import quickstart


def main() -> None:
    torch.manual_seed(0)
    images, labels = quickstart.digits()
    model = quickstart.train(images[:800], labels[:800])
    noisy, labels = quickstart.DRIFTS["noise"](images[800:]), labels[800:]

    def error(network: torch.nn.Module) -> float:
        return quickstart.errors(network.eval(), {"held out": noisy[530:]}, labels[530:], "scoring")[0]

    before = error(model)
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-3)
    pieces = [ttahooks.EMATeacher(decay=0.9), ttahooks.StochasticRestore(p=0.01)]
    with ttahooks.attach(model, optimizer, pieces) as tta:
        for step in range(200):
            unlabelled = noisy[torch.randint(30, 530, (32,))]
            targets = tta.pseudo_labels(unlabelled).softmax(1)
            logits = model(torch.cat([noisy[:30], unlabelled]))
            loss = F.cross_entropy(logits[:30], labels[:30]) + step / 200 * F.cross_entropy(logits[30:], targets)
            loss.backward()
            if step % 2:  # The teacher and restore follow the optimiser, so accumulation needs nothing more.
                optimizer.step()
                optimizer.zero_grad()
    print(f"error (%): source {before:.1f}, student {error(model):.1f}, teacher {error(tta.teacher):.1f}")


if __name__ == "__main__":
    main()
