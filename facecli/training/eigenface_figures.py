"""The figures of `inspect-eigenfaces`. Each `draw_` function writes a PNG and returns its path."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from facecli.arrays import FloatArray, IntArray
from facecli.export.figures import BLUE, RED, create_figure
from facecli.formatting import escape_control_characters
from facecli.training.eigenface_analysis import MEAN_GRAY_LEVEL, EigenfaceAnalysis, Reconstruction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COMPONENT_NAMES = {
    "face": "eigenfaces",
    "eyes": "eigeneyes",
    "nose": "eigennoses",
    "mouth": "eigenmouths",
}
MAX_COMPONENT_COUNT = 63  # with the mean, a grid of 8 x 8 tiles
MAX_VARIED_COMPONENT_COUNT = 6
VARIATION_SIGMAS = (-3, -2, -1, 0, 1, 2, 3)
PERSON_MARKERS = "o^"
PERSON_COLOR_COUNT = 10  # matplotlib's default color cycle
NEIGHBOR_COUNT = 3
MAX_LABEL_CHARACTERS = 30
DISPLAY_GRAY_RANGE = (48, 208)  # the gray levels drawn as black and as white
GRID_WIDTH_INCHES = 10
LABEL_HEIGHT_INCHES = 0.35


class _Tile(NamedTuple):
    label: str
    pixels: FloatArray  # shape (height, width)
    is_signed: bool = False  # an eigenvector, drawn with zero as mid-gray


def draw_components(
    analysis: EigenfaceAnalysis, component_count: int, output_directory: Path
) -> Path:
    """Draw the mean image and the first `component_count` eigenvectors."""
    pca, shape = analysis.pca, analysis.image_shape
    tiles = [_Tile(f"mean {analysis.face_part}", pca.mean.reshape(shape))]
    eigenvectors = pca.eigenvectors[: min(component_count, MAX_COMPONENT_COUNT)]
    for index, eigenvector in enumerate(eigenvectors):
        label = f"{index + 1}: {pca.explained_variance_ratio[index]:.1%}"
        tiles.append(_Tile(label, eigenvector.reshape(shape), is_signed=True))
    component_name = COMPONENT_NAMES[analysis.face_part]
    title = f"Mean and first {component_name}, with their explained variance"
    return _draw_tiles(tiles, title, output_directory / f"{component_name}.png")


def draw_reconstructions(
    analysis: EigenfaceAnalysis,
    original: FloatArray,
    reconstructions: Sequence[Reconstruction],
    output_directory: Path,
) -> Path:
    """Draw the `reconstructions` beside their `original` image."""
    tiles = [
        _Tile(f"k = {step.component_count}\nRMSE {step.error:.1f}", step.pixels)
        for step in reconstructions
    ]
    tiles.append(_Tile("original", original))
    component_name = COMPONENT_NAMES[analysis.face_part]
    title = f"Reconstruction from k {component_name} (RMSE in gray levels of 255)"
    return _draw_tiles(tiles, title, output_directory / f"{analysis.face_part}-reconstruction.png")


def draw_component_variations(
    analysis: EigenfaceAnalysis, component_count: int, output_directory: Path
) -> Path:
    """Draw one row per component: the mean image shifted along it by `VARIATION_SIGMAS`."""
    eigenvectors = analysis.pca.eigenvectors[: min(component_count, MAX_VARIED_COMPONENT_COUNT)]
    weight_sigmas = analysis.weights.std(axis=0)
    tiles = []
    for index, eigenvector in enumerate(eigenvectors):
        for sigma_count in VARIATION_SIGMAS:
            pixels = analysis.pca.mean + sigma_count * weight_sigmas[index] * eigenvector
            label = f"PC {index + 1}: {sigma_count:+} SD" if sigma_count else "mean"
            tiles.append(_Tile(label, pixels.reshape(analysis.image_shape)))
    title = (
        f"Mean {analysis.face_part}, shifted along each principal component (PC) "
        "in standard deviations (SD)"
    )
    path = output_directory / f"{analysis.face_part}-components.png"
    return _draw_tiles(tiles, title, path, column_count=len(VARIATION_SIGMAS))


def draw_non_mated_reconstruction(
    analysis: EigenfaceAnalysis, output_directory: Path
) -> Path | None:
    """Draw one image as a mated and as a non-mated probe, or return None if there are too few."""
    comparison = analysis.build_held_out_comparison()
    if comparison is None:
        return None
    probe = comparison.image
    tiles = []
    for face_space, role in (
        (comparison.with_person, "enrolled"),
        (comparison.without_person, "not enrolled"),
    ):
        reconstruction = face_space.reconstruct_image(probe)[-1]
        residual = MEAN_GRAY_LEVEL + probe - reconstruction.pixels
        [nearest_index] = face_space.find_nearest(probe, 1)
        nearest_name = _format_label(face_space.names[nearest_index])
        tiles += [
            _Tile(f"probe: {_format_label(comparison.name)},\n{role}", probe),
            _Tile("reconstruction", reconstruction.pixels),
            _Tile(f"residual\n(RMSE {reconstruction.error:.1f})", residual),
            _Tile(f"nearest neighbor:\n{nearest_name}", face_space.images[nearest_index]),
        ]
    title = (
        "Why a non-mated probe is reconstructed as another person\n"
        "A reconstruction is a linear combination of the training faces, and omits the residual.\n"
        "There is always a nearest neighbor: only the threshold prevents a false match."
    )
    path = output_directory / f"{analysis.face_part}-stranger.png"
    return _draw_tiles(tiles, title, path, column_count=4)


def draw_eigenvalue_decay(analysis: EigenfaceAnalysis, output_directory: Path) -> Path:
    """Draw the scree plot and the cumulative explained variance."""
    path = output_directory / f"{analysis.face_part}-eigenvalues.png"
    title = f"Eigenvalue decay of the {COMPONENT_NAMES[analysis.face_part]}"
    variance_ratios = analysis.pca.explained_variance_ratio
    suggested_count = analysis.pca.suggested_count
    ranks = np.arange(1, len(variance_ratios) + 1)
    with create_figure(path, 9, 3.8, title) as figure:
        scree_axes, cumulative_axes = figure.subplots(1, 2)
        scree_axes.semilogy(ranks, 100 * variance_ratios.clip(1e-8), color=BLUE)
        scree_axes.set(xlabel="component", ylabel="explained variance (%)")
        cumulative_axes.plot(ranks, 100 * variance_ratios.cumsum(), color=BLUE)
        cumulative_axes.set(
            xlabel="number of components", ylabel="cumulative explained variance (%)"
        )
        label = f"suggested k = {suggested_count}"
        for axes in (scree_axes, cumulative_axes):
            axes.axvline(suggested_count, color=RED, linestyle="--", label=label)
        cumulative_axes.legend(loc="lower right")
    return path


def draw_people(
    analysis: EigenfaceAnalysis, probe: FloatArray | None, output_directory: Path
) -> Path:
    """Draw every face by its first two weights, and `probe` with its nearest neighbors."""
    path = output_directory / f"{analysis.face_part}-people.png"
    title = f"Projection onto the first two {COMPONENT_NAMES[analysis.face_part]}"
    with create_figure(path, 8.5, 5.5 if probe is None else 7, title) as figure:
        grid = figure.add_gridspec(2, height_ratios=(7, 2))
        axes = figure.add_subfigure(grid[:] if probe is None else grid[0]).subplots()
        _plot_people(axes, analysis)
        if probe is not None:
            # Neighbors are nearest in all retained components, not just the two that are drawn.
            neighbor_indices = analysis.find_nearest(probe, NEIGHBOR_COUNT)
            _plot_probe(axes, analysis, probe, neighbor_indices)
            tiles = [_Tile("probe (star)", probe)]
            for rank, index in enumerate(neighbor_indices, 1):
                label = f"rank {rank}: {_format_label(analysis.names[index])}"
                tiles.append(_Tile(label, analysis.images[index]))
            _show_tiles(figure.add_subfigure(grid[1]).subplots(1, len(tiles)), tiles)
    return path


def _plot_people(axes: Axes, analysis: EigenfaceAnalysis) -> None:
    """Give the people with the most images a marker each, and draw the others in gray."""
    names, points = np.array(analysis.names), analysis.weights[:, :2]
    image_counts = Counter(analysis.names).most_common(PERSON_COLOR_COUNT * len(PERSON_MARKERS))
    legend_names = [name for name, _ in image_counts]
    handles, labels = [], []
    other_points = points[~np.isin(names, legend_names)]
    if len(other_points):
        handles.append(axes.scatter(other_points[:, 0], other_points[:, 1], s=8, color="0.8"))
        labels.append("other people")
    for index, name in enumerate(legend_names):
        marker_index, color_index = divmod(index, PERSON_COLOR_COUNT)
        color, marker = f"C{color_index}", PERSON_MARKERS[marker_index]
        handles.append(axes.scatter(*points[names == name].T, color=color, marker=marker))
        labels.append(" " + _format_label(name))  # matplotlib hides a label that starts with "_"
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    first_ratio, second_ratio = analysis.pca.explained_variance_ratio[:2]
    axes.set(xlabel=f"component 1 ({first_ratio:.1%})", ylabel=f"component 2 ({second_ratio:.1%})")


def _plot_probe(
    axes: Axes, analysis: EigenfaceAnalysis, probe: FloatArray, neighbor_indices: IntArray
) -> None:
    probe_x, probe_y = analysis.project_images(probe[None])[0, :2]
    axes.scatter(probe_x, probe_y, marker="*", s=260, color="black", zorder=3)
    for rank, index in enumerate(neighbor_indices, 1):
        x, y = analysis.weights[index, :2].tolist()
        axes.plot([probe_x, x], [probe_y, y], color="black", linewidth=0.8, linestyle=":")
        text_offset = (9 * rank - 21, 6)  # differs by rank, so close neighbors stay legible
        axes.annotate(str(rank), (x, y), text_offset, textcoords="offset points")


def _format_label(name: str) -> str:
    """Truncate `name`, and escape "$", which starts a formula in matplotlib."""
    return escape_control_characters(name)[:MAX_LABEL_CHARACTERS].replace("$", r"\$")


def _show_tiles(tile_axes: Iterable[Axes], tiles: Sequence[_Tile]) -> None:
    for axes, tile in zip(tile_axes, tiles, strict=True):
        amplitude = float(np.abs(tile.pixels).max())
        black, white = (-amplitude, amplitude) if tile.is_signed else DISPLAY_GRAY_RANGE
        axes.imshow(tile.pixels, "gray", vmin=black, vmax=white, interpolation="bicubic")
        axes.set_title(tile.label, fontsize=10)
        axes.set_axis_off()


def _draw_tiles(
    tiles: Sequence[_Tile], title: str, path: Path, column_count: int | None = None
) -> Path:
    """Draw a grid of equally sized tiles, by default 8 per row, or 4 if they are wide."""
    height, width = tiles[0].pixels.shape
    column_count = column_count or (8 if width < 1.5 * height else 4)
    row_count = math.ceil(len(tiles) / column_count)
    title_inches = 0.6 + title.count("\n") / 3
    row_inches = GRID_WIDTH_INCHES / column_count * height / width + LABEL_HEIGHT_INCHES
    height_inches = title_inches + row_count * row_inches
    with create_figure(path, GRID_WIDTH_INCHES, height_inches, title) as figure:
        tile_axes = [
            figure.add_subplot(row_count, column_count, index + 1) for index in range(len(tiles))
        ]
        _show_tiles(tile_axes, tiles)
    return path
