"""A function of fixed shapes as a CUDA graph, which launches all its kernels in one call."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Generator, Tensor

from commrl.core.errors import say_once
from commrl.core.internals import tree_flatten, tree_leaves, tree_map, tree_unflatten
from commrl.pipelines.speed.watching import watching

MOST_GRAPHS = 4  # of one function. Each keeps all the memory that it used
Replay = Callable[[], Any]


class Captured:
    """`function` takes and returns nests of tensors, and may change others in place.

    For each shape of input, the first call is plain. The second is recorded, and the recording is
    used only if it does what a plain call does. Each call also says what it takes as `fixed`, and
    is recorded anew if that has changed.
    """

    def __init__(
        self, name: str, function: Callable[[Any], Any], generators: Sequence[Generator] = ()
    ) -> None:
        self._name, self._function, self._generators = name, function, list(generators)
        self._graphs: dict[Any, tuple[list[Tensor], Replay] | None] = {}
        self._fixed: Any = None
        self._recordings = 0
        self.active = True

    def __call__(self, inputs: Any, fixed: Any) -> Any:
        leaves, nesting = tree_flatten(inputs)
        shapes = (repr(nesting), *(x.shape for x in leaves))
        if fixed != self._fixed:
            self._graphs, self._fixed = {}, fixed
        if graph := self._graphs.get(shapes):
            for place, value in zip(graph[0], leaves, strict=True):
                place.copy_(value)
            return tree_map(torch.clone, graph[1]())
        if shapes in self._graphs and self.active:
            return self._record(shapes, [x.clone() for x in leaves], nesting)
        self._graphs[shapes] = None
        return self._function(inputs)

    def _record(self, shapes: Any, static_inputs: list[Tensor], nesting: Any) -> Any:
        def call() -> Any:
            return self._function(tree_unflatten(static_inputs, nesting))

        device = static_inputs[0].device
        generators = [_default_generator(device), *self._generators]
        first = [generator.get_state() for generator in generators]
        with _side_stream(device) as waits, watching() as watch:
            call()

        def rewind() -> None:
            watch.undo()
            list(map(Generator.set_state, generators, first, strict=True))

        # Watching changes the rounding of some operations, so the reference takes one more call.
        rewind()
        results, changed = tree_map(torch.clone, call()), [x for x, _ in watch.before]
        expected = [*tree_leaves(results), *(x.clone() for x in changed)]
        last = [generator.get_state() for generator in generators]
        self._recordings += 1
        fault = "reads a tensor's values in Python" if watch.reads or waits else ""
        if self._recordings > MOST_GRAPHS:
            fault = "keeps changing its shapes or a Python value"
        if not fault:
            try:
                rewind()
                replay = record(call, device, self._generators)
                rewind()
                replayed = tree_map(torch.clone, replay())
                if all(map(_agree, [*tree_leaves(replayed), *changed], expected, strict=True)):
                    self._graphs[shapes] = static_inputs, replay
                    return replayed
                fault = "gave another result as a graph"
            except RuntimeError as error:
                fault = f"could not be recorded ({str(error).strip().splitlines()[0]})"
            after = expected[len(expected) - len(changed) :]
            with torch.inference_mode():
                for tensor, value in zip(changed, after, strict=True):
                    tensor.copy_(value)
            list(map(Generator.set_state, generators, last, strict=True))
        say_once(f"{self._name} runs without a CUDA graph, which is slower: it {fault}")
        self.active = False
        return results


def record(call: Callable[[], Any], device: torch.device, own: Sequence[Generator]) -> Replay:
    """What it returns repeats the kernels of `call`, on the same memory."""
    graph = torch.cuda.CUDAGraph()
    for generator in own:
        graph.register_generator_state(generator)
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph):
                results = call()
        except RuntimeError:
            # A recording that fails leaves its stream current, and the generators unusable.
            torch.cuda.set_stream(stream)
            for generator in (_default_generator(device), *own):
                generator.graphsafe_set_state(generator.clone_state())
            raise

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def _default_generator(device: torch.device) -> Generator:
    cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if cuda else torch.default_generator


@contextmanager
def _side_stream(device: torch.device) -> Iterator[list[Any]]:
    """Warm up on a side stream, as CUDA requires. Yields a list of any synchronisations."""
    waits: list[Any] = []
    if device.type != "cuda":
        yield waits
        return
    stream, usual = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(usual)
    with torch.cuda.stream(stream), warnings.catch_warnings(record=True, action="always") as said:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    usual.wait_stream(stream)
    waits += [x for x in said or () if "called a synchronizing" in str(x.message)]


def _agree(ours: Tensor, expected: Tensor) -> bool:
    """The same kernels ran, so only the order of a sum may differ."""
    if not expected.is_floating_point():
        return ours.equal(expected)
    return torch.allclose(ours, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
