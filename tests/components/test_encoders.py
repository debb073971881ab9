import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from commrl import components, envs
from commrl.components.layers import AgentLinear, ImageFeatures, ObservationLinear
from commrl.core import compact, keys


@pytest.mark.parametrize(
    ("ours", "theirs"), [(components.GRUCell, nn.GRUCell), (components.LSTMCell, nn.LSTMCell)]
)
def test_cells_match_torch_in_values_and_gradients(ours, theirs):
    (projection, memory), cell = components.Memory(ours, 6, hears=4).module, theirs(4, 6)
    with torch.no_grad():
        cell.weight_ih.copy_(projection.layer.weight.T)
        cell.weight_hh.copy_(memory.recur.weight.T)
        cell.bias_hh.zero_()
    inbox, hidden, second = torch.randn(5, 4), torch.randn(5, 6), torch.randn(5, 6)
    projected = cell.bias_ih.detach() + projection.compute(inbox)
    if theirs is nn.GRUCell:
        got, expected = memory.compute(projected, hidden), cell(inbox, hidden)
    else:
        got = torch.cat(memory.compute(projected, hidden, second))
        expected = torch.cat(cell(inbox, (hidden, second)))
    assert_close(got, expected)
    (got.square().sum() + expected.square().sum()).backward()
    assert_close(memory.recur.weight.grad.T, cell.weight_hh.grad)
    assert_close(projection.layer.weight.grad.T, cell.weight_ih.grad)


@pytest.mark.parametrize("agents", [None, 3])
def test_image_features_are_products_of_the_stored_matrices_with_each_patch(agents):
    features, observation = ImageFeatures((12, 14, 2), 338, agents), torch.rand(4, 5, 3, 338)
    x = observation[..., :336].unflatten(-1, (12, 14, 2)).movedim(2, 4)  # [4, 5, H, W, N, C]
    for layer, (kernel, stride, _) in zip(features.layers, features.LAYERS, strict=True):
        x = layer(x.unfold(2, kernel, stride).unfold(3, kernel, stride).flatten(-3)).relu()
    expected = torch.cat([x.movedim(4, 2).flatten(-3), observation[..., 336:]], -1)
    assert_close(features(observation), expected)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    "task", ["predator-prey/easy", "predator-prey/medium", "traffic-junction/hard"]
)
def test_compact_observations_give_the_dense_result_and_gradient(task, shared):
    env = envs.make(task, 3, compact=True)
    observation = env.rollout(9)[keys.OBSERVATION]
    layer = ObservationLinear(env.obs_size, 7, None if shared else env.n_agents)
    results = [layer(observation), layer(compact.dense(observation, env.obs_size))]
    assert_close(*results)
    gradients = [torch.autograd.grad(y.square().sum(), layer.weight) for y in results]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_broadcast_row_gives_the_result_of_its_copies():
    layer, row = AgentLinear(4, 3), torch.randn(2, 1, 4, requires_grad=True)
    results = [layer(row.expand(2, 5, 4)), layer(row.repeat(1, 5, 1))]
    assert_close(*results)
    scale = torch.randn(2, 5, 3)
    assert_close(*(torch.autograd.grad((y * scale).sum(), [row, layer.weight]) for y in results))


def test_unshared_weights_belong_to_one_agent_each():
    layer = AgentLinear(4, 3, agents=2)
    layer(torch.randn(5, 2, 4))[:, 0].sum().backward()
    assert layer.weight.grad[0].all() and not layer.weight.grad[1].any()


def test_parts_and_chains_take_other_keys():
    scorer = components.RNDScorer(3).remap({keys.OBSERVATION: "pixels", keys.IMPORTANCE: "score"})
    gate = components.ThresholdGate(0.0).remap({keys.IMPORTANCE: "score", keys.SENT: "talks"})
    assert scorer.in_keys == ["pixels"] and "score" in scorer.out_keys
    result = gate(scorer(TensorDict(pixels=torch.randn(2, 4, 3), batch_size=[2])))
    assert result["talks"].shape == (2, 4, 1) and result["talks"].all()
    assert keys.IMPORTANCE not in result.keys(True)


def test_actors_never_pick_an_illegal_action():
    legal = torch.tensor([False, True, False, True]).expand(4000, 1, 4)
    values = components.ActionHead({keys.HIDDEN: 3}, keys.LOGITS, 4).compute(
        legal, torch.randn(4000, 1, 3)
    )
    explored = components.EpsilonGreedy(start=1.0).compute(values, legal)
    assert explored.flatten().bincount().tolist() == pytest.approx([0, 2000, 0, 2000], rel=0.05)
    for action in (
        components.CategoricalActor().compute(values),
        components.EpsilonGreedy(start=0.0).compute(values, legal),
    ):
        assert legal.gather(-1, action[..., None]).all()


def test_sampled_actions_follow_the_logits():
    logits = torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 1, 3)
    action = components.CategoricalActor().compute(logits)
    assert (action.flatten().bincount() / 20_000).tolist() == pytest.approx(
        [0.1, 0.2, 0.7], abs=0.01
    )
    log_prob, entropy = components.ActionLikelihood().compute(logits, action)
    expected = torch.distributions.Categorical(logits=logits)
    assert_close(log_prob[..., 0], expected.log_prob(action))
    assert_close(entropy[..., 0], expected.entropy())


@pytest.mark.parametrize("rows", [3, 1000])
@pytest.mark.parametrize("biased", [True, False])
def test_small_and_large_products_match_a_plain_one(rows, biased):
    x = torch.randn(rows, 3, 240)[..., ::2].requires_grad_()
    layer, scale = AgentLinear(120, 100, bias=biased), torch.randn(rows, 3, 100) / rows
    results = [layer(x), x @ layer.weight + (layer.bias if biased else 0)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y, [x, *layer.parameters()], scale) for y in results))
