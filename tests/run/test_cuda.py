import pytest
import torch
from support import PAIRS, SMALL, quick_options

from commrl import envs
from commrl.core import keys
from commrl.recipes import api

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", envs.TASKS)
def test_the_rules_give_the_same_step_on_both_devices(name):
    cpu, gpu = envs.make(name, 16, **quick_options(name)), envs.make(name, 16, device="cuda")
    generator = torch.Generator().manual_seed(0)
    cpu.rollout(3)
    action, noise = cpu.full_action_spec.rand()[keys.ACTION], cpu.task.draw(16, generator)
    world, moved = ({k: v.cuda() for k, v in tensors.items()} for tensors in (cpu.world, noise))
    results = cpu.task.step(cpu.world, action, noise), gpu.task.step(world, action.cuda(), moved)
    torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("method", "learner"), PAIRS)
def test_a_gpu_run_continues_on_a_cpu(tmp_path, method, learner):
    settings = {"learner": learner, "device": "cuda", "frames": 480}
    api.train(method, "traffic-junction/hard", SMALL, settings, out=tmp_path, quiet=True)
    assert api.evaluate(tmp_path)["length"] == 80
    assert api.resume(tmp_path, frames=960, device="cpu", quiet=True)["frames"] == 960
