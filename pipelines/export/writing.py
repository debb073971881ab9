"""The files of an export."""

import inspect
import logging
import math
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from commrl.components.channel import BITS_PER_VALUE
from commrl.components.packets import Pack
from commrl.core import keys
from commrl.core.errors import InputError
from commrl.core.extras import require
from commrl.core.settings import as_record
from commrl.envs import TaskEnv
from commrl.pipelines.config import Config, link_sections
from commrl.pipelines.export.stages import Agent, Stage, only_agent, tells_agents_apart
from commrl.pipelines.export.to_c import write_c
from commrl.pipelines.export.vectors import vectors_of
from commrl.pipelines.files import versions, write_json
from commrl.pipelines.policy import Policy

FORMAT = 2
KEPT = ("bytes", "bits", "codebook", "budget", "bid_bits", "teams")  # of the channel's settings


def deployed(config: Config) -> Config:
    """`config` without simulated loss, liars or faults. Coding, bids and defences stay."""
    kept = {name: getattr(config.channel, name) for name in KEPT}
    channel = link_sections.Channel(**kept)
    return replace(
        config, channel=channel, liars=link_sections.Liars(), faults=link_sections.Faults()
    )


def write_export(
    policy: Policy, config: Config, env: TaskEnv, out: Path, radio: Mapping[str, Any], c: bool
) -> dict[str, Any]:
    """Fill a new or empty folder, all at once. Return its manifest, with any C agent's costs.

    `radio` is the channel that the team was trained on.
    """
    costs = {}
    if c:
        require("emx_onnx_cgen", extra="c")
    runtime = require(f"{__package__}.runtime", extra="export")  # first: it turns telemetry off
    require("onnxscript", extra="export")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is already in use; choose another --out")
    separate = tells_agents_apart(policy)
    shared = [f"team-{team}" if policy.teams > 1 else "." for team in env.teams]
    folders = [f"agent-{index}" if separate else folder for index, folder in enumerate(shared)]
    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.resolve().parent) as scratch, torch.no_grad():
        for folder in dict.fromkeys(folders):
            index = folders.index(folder)
            agent = Agent(only_agent(policy, index, env.teams[index]), env)
            stages = _write_stages(agent, Path(scratch, folder))
        size = sum(agent.memory.values())
        manifest = {
            "format": FORMAT,
            "method": config.method,
            "task": config.task,
            "task_options": as_record(config.env),
            "agents": env.n_agents,
            "actions": env.n_actions,
            "spaces": env.task.spaces(),
            "channels": env.teams if config.channel.teams == "own" else [0] * env.n_agents,
            "trained_on": radio,
            "greedy": config.greedy,
            "draws": agent.draws,
            "memory": {"size": size, "cleared": size - agent.lasting},
            "message": _message(agent, config),
            "models": folders,
            "stages": stages,
            "versions": versions(),
        }
        Path(scratch, "agent.py").write_text(inspect.getsource(runtime), encoding="utf-8")
        write_json(Path(scratch, "manifest.json"), manifest)
        team = [runtime.Agent(scratch, index) for index in range(env.n_agents)] if c else []
        for folder in dict.fromkeys(folders):
            vectors = vectors_of(runtime, Path(scratch), folders.index(folder))
            write_json(Path(scratch, folder, "vectors.json"), vectors)
            if c:
                costs = {"c": write_c(Path(scratch, folder), team, vectors)}
        out.mkdir(exist_ok=True)
        for path in sorted(Path(scratch).iterdir(), key=lambda path: path.stem == "manifest"):
            shutil.move(path, out)
    return manifest | costs


def _write_stages(agent: Agent, folder: Path) -> list[dict[str, Any]]:
    folder.mkdir(exist_ok=True)
    for logger in ("torch.onnx", "onnx_ir"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    sends = ["send" if index == 0 else f"send-{index + 1}" for index in range(len(agent.spoken))]
    described = []
    for index, name in enumerate([*sends, "act"]):
        stage = Stage(agent, index).eval()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.export.export(stage, tuple(stage.inputs.values()))
            # Both would be stored: the first as a pickle, the second with this machine's paths.
            program.example_inputs = None
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)
            torch.export.save(program, folder / f"{name}.pt2")
            inputs, outputs = list(stage.inputs), list(stage.outputs)
            model = torch.onnx.export(
                program, input_names=inputs, output_names=outputs, verbose=False, optimize=False
            )
        assert model is not None
        _simplify(model.model)
        for operation in model.model.graph:
            operation.metadata_props.clear()
        model.save(folder / f"{name}.onnx")
        # An operation that it lacks should fail here, and not on the robot.
        require("onnxruntime", extra="export").InferenceSession(folder / f"{name}.onnx")
        shapes = {"inputs": _shapes(stage.inputs), "outputs": _shapes(stage.outputs)}
        described.append({"name": name} | shapes)
    return described


def _simplify(model: Any) -> None:
    """The exporter's own optimiser takes any constant up to 1e-8 for 0, and so drops epsilons."""
    optimizer = require("onnxscript.optimizer", extra="export")
    passes = require("onnx_ir.passes.common", extra="export")
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)
    passes.NameFixPass()(model)


def _shapes(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {
        name: {"shape": list(tensor.shape), "type": str(tensor.dtype).removeprefix("torch.")}
        for name, tensor in tensors.items()
    }


def _message(agent: Agent, config: Config) -> dict[str, Any] | None:
    if not agent.spoken:
        return None
    layout = next(m for m in agent.policy.modules() if isinstance(m, Pack)).layout
    coder = agent.coder
    numbers, bits = (coder.numbers, coder.bits) if coder else (layout.size, BITS_PER_VALUE)
    return {
        "fields": {keys.path(key)[-1]: width for key, width in layout.widths.items()},
        "coding": type(coder).__name__.lower() if coder else "float32",
        "values": numbers,
        "bits_per_value": bits,
        "bits": numbers * bits,
        "bytes": math.ceil(numbers * bits / 8),
        "addressed": agent.addressed,
        "budget": config.channel.budget,
    }
