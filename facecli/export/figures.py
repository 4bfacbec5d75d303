"""The matplotlib setup and file output that all figures share."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from facecli.media import files

# On import, matplotlib logs warnings about its font cache and a read-only home directory.
logging.getLogger("matplotlib").setLevel(logging.ERROR)

from matplotlib import rc_context  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.font_manager import findSystemFonts  # noqa: E402

BLUE = "#1f6fb2"
RED = "#c8442f"
FIGURE_DPI = 110


@contextmanager
def create_figure(
    path: Path, width_inches: float, height_inches: float, title: str
) -> Iterator[Figure]:
    """Yield an empty figure, and write it to `path` as a PNG when the block ends."""
    content = io.BytesIO()
    with (
        rc_context({"axes.spines.top": False, "axes.spines.right": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width_inches, height_inches), dpi=FIGURE_DPI, layout="constrained")
        figure.suptitle(title, fontweight="bold")
        yield figure
        figure.savefig(content, format="png")
    files.write_marked_file(path, content.getvalue(), "figure")


def list_system_font_files() -> list[str]:
    return findSystemFonts()
