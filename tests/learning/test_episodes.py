"""Collection, replay and the figures read off episodes."""

import pytest
import torch
from support import build, collected
from torchrl.collectors import Collector

from commrl.core import keys
from commrl.core.errors import InputError
from commrl.pipelines.learning import EpisodeBuffer, EpisodeCollector
from commrl.pipelines.learning.calibration import SAMPLES, Calibration
from commrl.pipelines.learning.playing import play
from commrl.pipelines.run.metrics import Tally

SHORT = ("predator-prey/easy", {"env.size": 2, "env.predators": 1, "env.horizon": 200})


def test_a_collection_holds_whole_episodes_and_stops_with_the_longest():
    _, env, policy = build("silent", *SHORT)
    collector = EpisodeCollector(env, policy)
    assert isinstance(collector, Collector)
    episodes = next(iter(collector))
    lengths = episodes[keys.VALID].sum((1, 2))
    assert episodes.shape == (6, lengths.max() + 1) and lengths.min() < lengths.max() < 200
    for episode, length in zip(episodes, lengths, strict=True):
        assert episode[keys.VALID][:length].all()
        rewards = episode[keys.after(keys.REWARD)].flatten().tolist()
        assert rewards == pytest.approx([-0.05] * (length - 1) + [0] * (len(rewards) - length + 1))
        assert episode[keys.after(keys.TERMINATED)].flatten().float().argmax() == length - 1
        assert episode[keys.SUCCESS][length] and not episode[keys.SUCCESS][length - 1]


@pytest.mark.thorough
def test_replay_returns_the_newest_episodes_unchanged_and_survives_a_reload():
    _, env, _policy, episodes = collected("immac", *SHORT, {"learner": "qmix"})
    episodes["number"] = torch.arange(6)[:, None].expand(episodes.shape)
    buffer, reloaded = EpisodeBuffer(env, 4, 50), EpisodeBuffer(env, 4, 50)
    buffer.extend(episodes[:5])
    reloaded.load_state_dict(buffer.state_dict())
    for each in (buffer, reloaded):
        each.extend(episodes[5:])
        sample = each.sample()
        number = sample["number"][:, 0]
        assert set(number.tolist()) == {2, 3, 4, 5}
        assert sample.shape[1] == sample[keys.VALID].sum((1, 2)).max() + 1
        real = torch.arange(sample.shape[1]) <= sample[keys.VALID].sum(1)
        assert (sample[real] == episodes[number, : sample.shape[1]][real]).all()
        assert not sample[~real].any()
    assert (buffer[:] == reloaded[:]).all()


def test_a_buffer_that_cannot_fit_is_refused_with_a_size_that_would():
    _, env, _ = build("silent", "predator-prey/hard")
    with pytest.raises(InputError, match=r"q.buffer = 100000000 needs .* at most \d+ would fit"):
        EpisodeBuffer(env, 10**8, 32)


def test_figures_follow_their_definitions():
    settings = {"message.rounds": 1, "message.width": 16}
    episodes = collected("gin", "traffic-junction/easy", settings)[3]
    tally = Tally()
    tally.add_episodes(episodes[:2])
    tally.add_episodes(episodes[2:])
    figures, real = tally.means(), episodes[:, :20]
    alive = real[keys.ALIVE]
    messages = (real[keys.SENT] & alive).sum().item()
    assert 0 < messages < alive.sum() < alive.numel()
    expected = {
        "return": real[keys.after(keys.REWARD)].sum().item() / (6 * 5),
        "length": 20,
        "success": episodes[keys.SUCCESS][:, 20].float().mean().item(),
        "completed": real[keys.after(keys.AGENT_TERMINATED)].sum().item() / 6,
        "send_rate": messages / alive.sum().item(),
        "true_reports": messages / alive.sum().item(),
        "bits_per_step": messages * 16 * 32 / (6 * 20),
        "synchrony/2": real[keys.SYNCHRONY][:, :, 2][alive[:, :, 2]].mean().item(),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_training_episodes_can_be_cut_short_without_ending():
    _, env, policy = build("silent", "spread")
    episodes = next(iter(EpisodeCollector(env, policy, max_steps=3)))
    assert episodes[keys.VALID][..., 0].tolist() == [[True, True, True, False]] * 6
    assert not episodes[keys.after(keys.TERMINATED)].any()


def test_calibration_meets_the_rate_at_once_after_scores_shrink_and_stays_bounded():
    settings = {"gate.rate": 0.1, "train.envs": 100, "novelty.kind": "rnd"}
    _, env, policy = build("immac", "beacon", settings)
    calibration = Calibration(policy)
    for _ in range(4):
        calibration.update(play(env, policy, explore=True))
    for name, weights in policy.named_parameters():
        if "predictor" in name or "target" in name:
            weights.data *= 0.3
    calibration.update(play(env, policy, explore=True))
    assert play(env, policy, explore=True)[keys.SENT][:, :8].float().mean() == pytest.approx(
        0.1, abs=0.02
    )
    assert len(calibration.state_dict()["window"][keys.VALID]) == SAMPLES / (8 * 4)


def test_a_collector_loads_its_own_state():
    collector = EpisodeCollector(*build("silent", "beacon")[1:])
    collector.load_state_dict(collector.state_dict())
    assert next(iter(collector))[keys.VALID].sum() == 6 * 8
