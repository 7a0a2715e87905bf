"""The loop that trains each half of the demo model, and that resumes where it was stopped."""

import random
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

_WARM_UP_STEPS = 100
_DECAY_SHARE = 0.3
_STEPS_BETWEEN_SAVES = 250
_PEAK_RATE = 3e-3


class Muon(torch.optim.Optimizer):
    """Momentum with each matrix's update made orthogonal (Jordan et al., 2024).

    torch's own runs in bfloat16, which most CPUs multiply slowly.
    """

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.1)
            update = _orthogonalised(weight.grad.lerp(momentum, 0.9))
            adam_scale = 0.2 * max(weight.shape) ** 0.5  # so that both can share a learning rate
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update, alpha=group["lr"] * adam_scale)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular values near 1, by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def optimise(
    model: nn.Module,
    layers: nn.Module,
    loss_at: Callable[[int, random.Random], Tensor],
    steps: int,
    seed: int,
    save_file: Path,
) -> None:
    """Train `model`, from `save_file` if it exists. The matrices of `layers` take Muon's steps.

    `loss_at` gets the step, and all its randomness. That depends only on the seed
    and the step, so a run that resumes ends with the weights of an unbroken one.
    """
    weights = [weight.requires_grad_() for weight in model.parameters()]
    matrices = [weight for weight in layers.parameters() if weight.dim() == 2]
    others = [weight for weight in weights if all(weight is not matrix for matrix in matrices)]
    muon = Muon(matrices, weight_decay=0.05)
    adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    parts: dict[str, nn.Module | torch.optim.Optimizer] = {
        "model": model,
        "muon": muon,
        "adam": adam,
    }
    first_step = 0
    if save_file.exists():
        saved = torch.load(save_file, weights_only=True)
        first_step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    losses = []
    for step in range(first_step, steps):
        done = step + 1
        rate = _PEAK_RATE * min(1, done / _WARM_UP_STEPS, (1 - step / steps) / _DECAY_SHARE)
        loss = loss_at(step, random.Random(f"{save_file.stem}/{seed}/{step}"))
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        for optimiser in (muon, adam):
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
        losses.append(loss.item())
        if done % _STEPS_BETWEEN_SAVES == 0 or done == steps:
            mean_loss = sum(losses) / len(losses)
            print(f"{save_file.stem} step {done}/{steps}: loss {mean_loss:.4f}", flush=True)
            losses.clear()
            states = {name: part.state_dict() for name, part in parts.items()}
            unfinished = save_file.with_suffix(".part")
            torch.save({"step": done, **states}, unfinished)
            unfinished.replace(save_file)
