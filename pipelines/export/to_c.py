"""An exported agent as a C library. `emx-onnx-cgen` translates its stages; `c/` has the rest."""

import json
import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from commrl.core.errors import CommrlError, InputError, say_once
from commrl.core.extras import require

# Sums may be reordered, which lets a layer use vector instructions.
# GCC 12's -O3 made a program that crashed with AVX-512, where its sanitizers found no fault.
FLAGS = ("-O2", "-ftree-vectorize", "-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math")
_TYPES = {"float32": "float", "bool": "bool", "int32": "int32_t", "int64": "int64_t"}
# agent.c names these whether or not a stage has them.
_ALWAYS = {"index": "int64", "uniform": "float32", "packet": "float32", "packets": "float32"}
_ALWAYS |= dict.fromkeys(("alive", "sent", "delivered", "denied"), "bool")


def write_c(folder: Path, agents: list[Any], vectors: Mapping[str, Any]) -> dict[str, Any]:
    """Add `c/` beside a model's stages. If there is a compiler, check it and return its costs."""
    manifest = agents[0].manifest
    (target := folder / "c").mkdir()
    for source in (resources.files(__package__) / "c").iterdir():
        (target / source.name).write_bytes(source.read_bytes())
    stages = {stage["name"].replace("-", "_"): stage for stage in manifest["stages"]}
    for name, stage in stages.items():
        (target / f"{name}.c").write_text(_translated(folder / f"{stage['name']}.onnx", name))
    (target / "model.h").write_text(_header(manifest))
    (target / "model.c").write_text(_glue(stages, agents))
    (target / "vectors.h").write_text(_vectors(vectors, manifest))
    return _checked(target)


def _translated(file: Path, name: str) -> str:
    onnx, cgen = require("onnx", extra="c"), require("emx_onnx_cgen.compiler", extra="c")
    model = onnx.load(file)
    made = {output for node in model.graph.node for output in node.output}
    # The converter never writes an output that is a constant.
    for constant in model.graph.initializer:
        if constant.name not in made and constant.name in [x.name for x in model.graph.output]:
            own, constant.name = constant.name, f"{constant.name}_constant"
            model.graph.node.insert(0, onnx.helper.make_node("Identity", [constant.name], [own]))
    options = cgen.CompilerOptions(
        model_name=f"stage_{name}", large_temp_threshold_bytes=0, large_weight_threshold=0
    )
    try:
        code = cgen.Compiler(options).compile(model)
    except RuntimeError as error:
        raise InputError(f"the stage {file.stem} cannot be written in C: {error}") from None
    return re.sub(r"\bweight(?=\d+_)", f"{name}_weight", code)  # or the stages' names would clash


def _field(tensor: str, stage: int) -> str:
    return {"scratch": f"scratch{stage}", "next_scratch": f"scratch{stage + 1}"}.get(tensor, tensor)


def _header(manifest: Mapping[str, Any]) -> str:
    tensors: dict[str, Any] = {name: {"type": kind, "shape": []} for name, kind in _ALWAYS.items()}
    for index, stage in enumerate(manifest["stages"]):
        tensors |= {_field(k, index): x for k, x in (stage["inputs"] | stage["outputs"]).items()}
    message, agents = manifest["message"] or {}, manifest["agents"]
    if not message:
        tensors |= {
            name: tensors[name] | {"shape": [agents]} for name in _ALWAYS if name != "uniform"
        }
    continuous = "scale" in tensors
    sizes = {
        "AGENTS": agents,
        "OBSERVATION": tensors["observation"]["shape"][0],
        "ACTIONS": manifest["actions"],
        "CHOICES": tensors["action"]["shape"][0],
        "CONTINUOUS": int(continuous),
        "RESULT": "action" if continuous else "probabilities",
        "GREEDY": int(manifest["greedy"]),
        "ROUNDS": len(manifest["stages"]) - 1,
        "ADDRESSED": int(message.get("addressed", False)),
        "OUTBOX": agents if message.get("addressed") else 1,
        "VALUES": message.get("values", 1),
        "BITS": message.get("bits_per_value", 32),
        "BYTES": message.get("bytes", 4),
        "DRAWS": manifest["draws"],
        "CLEARED": manifest["memory"]["cleared"],
    }
    fields = (
        f"    {_TYPES[x['type']]} {k}[{math.prod(x['shape']) or 1}];" for k, x in tensors.items()
    )
    return _lines(
        "#pragma once\n#include <stdbool.h>\n#include <stdint.h>\n",
        *(f"#define COMMRL_{name} {value}" for name, value in sizes.items()),
        f"\ntypedef {_TYPES[tensors['packet']['type']]} commrl_number;\ntypedef struct {{",
        *fields,
        "} commrl_tensors;\n",
        "extern const int commrl_channels[COMMRL_AGENTS];",
        "extern const bool commrl_offered[COMMRL_AGENTS][COMMRL_ACTIONS];",
        "extern const float commrl_largest[COMMRL_AGENTS][COMMRL_ACTIONS];",
        "void commrl_run(commrl_tensors *t, int stage);",
    )


def _glue(stages: Mapping[str, Any], agents: list[Any]) -> str:
    declared, calls = [], []
    for index, (name, stage) in enumerate(stages.items()):
        tensors = [*stage["inputs"], *stage["outputs"]]
        declared.append(f"void stage_{name}({', '.join(['void *'] * len(tensors))});")
        given = ", ".join(f"t->{_field(tensor, index)}" for tensor in tensors)
        calls.append(f"    if (stage == {index}) stage_{name}({given});")
    offered, largest = ([getattr(x.spaces, k) for x in agents] for k in ("offered", "largest"))
    return _lines(
        '#include <math.h>\n#include "model.h"\n',
        f"const int commrl_channels[] = {_braced(agents[0].manifest['channels'])};",
        f"const bool commrl_offered[][COMMRL_ACTIONS] = {_braced(offered)};",
        f"const float commrl_largest[][COMMRL_ACTIONS] = {_braced(largest)};",
        *declared,
        "void commrl_run(commrl_tensors *t, int stage) {",
        *calls,
        "}",
    )


def _vectors(vectors: Mapping[str, Any], manifest: Mapping[str, Any]) -> str:
    def payloads(given: Any) -> list[Any]:
        texts = [given]
        if isinstance(given, dict):
            texts = [given.get(str(agent)) for agent in range(manifest["agents"])]
        return [[bool(text), list(bytes.fromhex(text or "00"))] for text in texts]

    steps = []
    for step in vectors["steps"]:
        given = [step[name] for name in ("born", "alive", "action_mask", "observation")]
        result = np.ravel(step.get("probabilities", step["action"]))
        boxes = ([payloads(x[box]) for x in step["rounds"]] for box in ("inbox", "outbox"))
        steps.append(_braced([*given, step.get("uniform", [0]), result, *boxes]) + ",")
    start = f"#define VECTORS_INDEX {vectors['index']}\nstatic const vector vectors[] = {{"
    return _lines(start, *steps, "};")


def _braced(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        return f"{{{', '.join(map(_braced, value)) or 0}}}"
    return "INFINITY" if value == math.inf else f"{value + 0:.9g}"


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"


def _checked(folder: Path) -> dict[str, Any]:
    if (compiler := shutil.which("cc")) is None:
        say_once("There is no C compiler here, so run check.c yourself")
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        program = str(Path(scratch, "check"))
        build = [
            compiler,
            *FLAGS,
            "-march=native",
            *map(str, folder.glob("*.c")),
            "-lm",
            "-o",
            program,
        ]
        for command in (build, [program]):
            ran = subprocess.run(command, capture_output=True, text=True, check=False)
            if ran.returncode:
                said = (ran.stdout + ran.stderr)[-2000:] or f"it ended with {ran.returncode}"
                raise CommrlError(f"the C agent is wrong: {said}")
    return json.loads(ran.stdout)
