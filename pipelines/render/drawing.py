"""Drawing recorded steps, with no display."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyArrowPatch
from PIL import Image

from commrl.envs.tasks.base import Bodies
from commrl.pipelines.render.recording import Moment

STEP_MS, LAST_MS = 600, 1800
DPI = 90
MAX_ARROWS = 24  # the strongest; the matrix shows all
MAX_NUMBERED = 24
TILES = np.array([to_rgb(c) for c in ("#e9ecf0", "#9aa4af", "#7fd192", "#dcc9a8")])
AGENT, LIAR, SPEAKING, ARROW, DISTRUST = "#2b5d9b", "#22252a", "#f5a623", "#3f8fd8", "#d62828"
ENEMY = "#8c3b2e"
LONGEST_SHOT = 8  # a target farther off is only being chased
MARGIN = 2  # round the ground that a battle covers


def write_gif(file: IO[bytes], moments: Sequence[Moment], title: str) -> None:
    first, *rest = _frames(moments, title)
    pauses = [STEP_MS] * len(rest) + [LAST_MS]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=pauses, loop=0)


def _frames(moments: Sequence[Moment], title: str) -> Iterator[Image.Image]:
    figure = Figure(figsize=(8, 4.4), dpi=DPI)
    canvas = FigureCanvasAgg(figure)
    world, links = figure.add_axes((0.03, 0.11, 0.5, 0.73)), figure.add_axes((0.61, 0.2, 0.35, 0.6))
    figure.text(0.5, 0.945, title, ha="center", size=12, parse_math=False)
    _legend(figure, moments)
    _frame_axes(world, links, moments)
    # All that stays the same is drawn once.
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    for step, moment in enumerate(moments):
        canvas.restore_region(background)
        status = f"step {step}     return {moment.earned:.2f}     {moment.bits:,.0f} bits sent"
        drawn = [figure.text(0.5, 0.88, status, ha="center", color="#555e68")]
        for artist in [*drawn, *_world(world, moment), *_links(links, moment)]:
            figure.draw_artist(artist)
            artist.remove()
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        yield picture.quantize(128, Image.Quantize.MEDIANCUT)


def _legend(figure: Figure, moments: Sequence[Moment]) -> None:
    def mark(marker: str, colour: Any) -> Line2D:
        return Line2D([], [], marker=marker, color=colour, linestyle="", markersize=9)

    entries = {"speaks": mark("o", SPEAKING)}
    if moments[0].scene.picture is None:
        entries["is heard"] = Line2D([], [], color=ARROW, linewidth=3)
    if any(moment.distrust.any() for moment in moments):
        entries["is distrusted"] = mark("X", DISTRUST)
    if moments[0].liar.any():
        entries["liar"] = mark("o", LIAR)
    if moments[0].scene.bodies:
        entries["enemy"] = mark("o", ENEMY)
    if goal := moments[0].scene.goal:
        entries[goal] = mark("s", TILES[2])
    figure.legend(entries.values(), entries, loc="lower center", ncols=5, frameon=False)


def _frame_axes(world: Axes, links: Axes, moments: Sequence[Moment]) -> None:
    scene, agents = moments[0].scene, len(moments[0].alive)
    height, width = (scene.tiles if scene.picture is None else scene.picture).shape[:2]
    world.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), aspect=1)
    if fought := [m.scene.bodies.places.numpy() for m in moments if m.scene.bodies]:
        (top, left), (bottom, right) = np.min(fought, (0, 1)), np.max(fought, (0, 1))
        world.set(xlim=(left - MARGIN, right + MARGIN), ylim=(bottom + MARGIN, top - MARGIN))
    world.set_axis_off()
    links.set(xlim=(-0.5, agents - 0.5), ylim=(agents - 0.5, -0.5), aspect=1)
    ticks = range(0, agents, agents // 12 + 1)
    links.set(xticks=ticks, yticks=ticks, xlabel="sender", ylabel="receiver")
    links.set_title("share of each receiver's attention", size=10)
    links.spines[:].set_visible(False)


def _cells(axes: Axes, colours: np.ndarray, lined: bool = True) -> Any:
    rows, columns = (np.arange(size + 1) - 0.5 for size in colours.shape[:2])
    gap = min(1.0, 20 / len(rows)) if lined else 0.0
    return axes.pcolormesh(columns, rows, colours, edgecolors="white", linewidth=gap)


def _world(axes: Axes, moment: Moment) -> Iterator[Any]:
    scene, alive = moment.scene, moment.alive
    if scene.picture is not None:
        yield axes.imshow(scene.picture)
        return
    yield _cells(axes, TILES[scene.tiles.cpu().numpy()], lined=scene.bodies is None)
    spot = _spread_out(scene.places.cpu().numpy()[:, ::-1], alive)
    x, y = spot.T
    across = np.ptp(axes.get_xlim())
    size = np.clip(0.42 * axes.bbox.width * 0.8 / across, 11, 24)
    if scene.bodies is not None:
        yield from _bodies(axes, scene.bodies, len(alive))
        size = 2 * scene.bodies.radius.min().item() * axes.bbox.width * 0.8 / across
    others = moment.attention * ~np.eye(len(alive), dtype=bool)
    for link in others.flatten().argsort()[::-1][:MAX_ARROWS]:
        receiver, sender = divmod(link, len(alive))
        share, apart = others[receiver, sender], np.abs(spot[sender] - spot[receiver]).max()
        if share > 0.02 and apart > 0.6:
            style: dict[str, Any] = {
                "arrowstyle": "-|>",
                "connectionstyle": "arc3,rad=0.15",
                "mutation_scale": 11,
            }
            look: dict[str, Any] = {
                "color": ARROW,
                "alpha": 0.25 + 0.7 * share,
                "linewidth": 0.4 + 3 * share,
            }
            ends: dict[str, Any] = {"shrinkA": 0.7 * size, "shrinkB": 0.7 * size}
            yield axes.add_patch(
                FancyArrowPatch(spot[sender], spot[receiver], **style, **look, **ends)
            )
    yield axes.scatter(
        x[moment.speaks], y[moment.speaks], (1.4 * size) ** 2, SPEAKING, linewidths=0
    )
    yield axes.scatter(x[alive], y[alive], size**2, np.where(moment.liar, LIAR, AGENT)[alive])
    for agent in alive.nonzero()[0] if len(alive) <= MAX_NUMBERED else ():
        font: dict[str, Any] = {
            "color": "white",
            "size": 0.58 * size,
            "ha": "center",
            "va": "center_baseline",
        }
        yield axes.text(x[agent], y[agent], str(agent), **font)
    doubted = (moment.distrust[~moment.liar] > 0.5).any(0)
    corner = 0.5 * size * DPI / 72 * across / axes.bbox.width
    yield _crosses(axes, spot[doubted] + [corner, -corner], (0.6 * size) ** 2)


def _bodies(axes: Axes, bodies: Bodies, agents: int) -> Iterator[Any]:
    """Each living unit, paler as it weakens, and a line to its target."""
    spots, strength = bodies.places.numpy()[:, ::-1], bodies.strength.tolist()
    for unit, target in enumerate(bodies.target.tolist()):
        if not strength[unit]:
            continue
        colour, alpha = AGENT if unit < agents else ENEMY, 0.3 + 0.7 * strength[unit]
        if target >= 0 and np.hypot(*(spots[target] - spots[unit])) < LONGEST_SHOT:
            yield from axes.plot(*spots[[unit, target]].T, color=colour, linewidth=0.4, zorder=1)
        body = Circle(spots[unit], bodies.radius[unit].item(), color=colour, alpha=alpha, lw=0)
        yield axes.add_patch(body)


def _links(axes: Axes, moment: Moment) -> Iterator[Any]:
    share = moment.attention[..., None]
    yield _cells(axes, ((1 - share) * TILES[0] + share * to_rgb(AGENT)).clip(0, 1))
    cell = axes.bbox.width * 0.8 / len(share)
    speakers = moment.speaks.nonzero()[0]
    yield axes.scatter(speakers, speakers, min(0.35 * cell, 9) ** 2, SPEAKING, linewidths=0)
    doubts = np.argwhere(moment.distrust > 0)
    yield _crosses(axes, doubts[:, ::-1], (0.5 * cell) ** 2 * moment.distrust[tuple(doubts.T)])


def _crosses(axes: Axes, spots: np.ndarray, area: Any) -> Any:
    return axes.scatter(
        spots[:, 0], spots[:, 1], area, DISTRUST, marker="X", edgecolors="white", linewidths=0.6
    )


def _spread_out(spots: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """Set agents who share a place in a small circle."""
    together = (spots[:, None] == spots).all(-1) & alive
    count, rank = together.sum(1), np.tril(together, -1).sum(1)
    angle = 2 * np.pi * rank / count.clip(1)
    return spots + 0.28 * (count > 1)[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
