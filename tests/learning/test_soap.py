"""SOAP is Adam in other axes, so it damps a swing that Muon keeps up."""

import pytest
import torch
from torch.testing import assert_close

from commrl.pipelines.learning.muon import Muon
from commrl.pipelines.learning.soap import LONGEST, Soap


def descend(optimizer, gradients):
    (weights,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        weights.grad = gradient.clone()
        optimizer.step()
        if isinstance(optimizer, Soap):
            optimizer.refresh()
    return weights.detach()


def soap(*shape):
    return Soap([torch.nn.Parameter(torch.zeros(shape))], 0.01, 0)


def test_a_side_that_keeps_its_axes_gets_adams_steps():
    gradients = torch.randn(20, LONGEST + 1, 1, generator=torch.Generator().manual_seed(0))
    gradients += gradients.sign()
    start = [torch.nn.Parameter(torch.ones_like(gradients[0])) for _ in range(2)]
    adam = torch.optim.AdamW(start[:1], 0.01, (0.9, 0.95), weight_decay=0.3)
    ours = descend(Soap(start[1:], 0.01, 0.3), gradients)
    assert_close(ours, descend(adam, gradients), atol=1e-3, rtol=0)


def test_each_matrix_of_a_stack_steps_as_it_would_alone_at_any_scale():
    gradients = torch.randn(12, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    alone = [descend(soap(6, 6), each) for each in gradients.unbind(1)]
    scales = torch.tensor([1e-6, 1, 1e4]).view(3, 1, 1)
    assert_close(descend(soap(3, 6, 6), gradients * scales), torch.stack(alone), atol=1e-3, rtol=0)


@pytest.mark.parametrize("used", [0, 1, 5])
def test_weights_of_inputs_that_are_never_on_stay_put(used):
    gradients = torch.randn(100, 12, 9, generator=torch.Generator().manual_seed(0))
    gradients[:, : 12 - used] = 0
    unused, rest = descend(soap(12, 9), gradients).split([12 - used, used])
    assert unused.abs().max() <= 0.01 * rest.norm()


@pytest.mark.parametrize(("kind", "least", "most"), [(Soap, 0.05, 0.055), (Muon, 0.6, 1.7)])
def test_a_direction_whose_gradient_keeps_turning_gets_a_small_step_unlike_muons(kind, least, most):
    """Momentum keeps (1 - 0.9) / (1 + 0.9) of a gradient that changes sign at every step."""
    left, right = torch.linalg.qr(
        torch.randn(2, 16, 2, generator=torch.Generator().manual_seed(0))
    ).Q
    turning, steady = left[:, :1] @ right[:, :1].T, left[:, 1:] @ right[:, 1:].T
    optimizer = kind([torch.nn.Parameter(torch.zeros(16, 16))], 0.01, 0)
    before = descend(optimizer, [(-1) ** t * 10 * turning + steady for t in range(200)]).clone()
    step = before - descend(optimizer, [10 * turning + steady])
    assert least < (step * turning).sum() / (step * steady).sum() < most
