"""The elements of a self-contained HTML page. Every function escapes the text that it is given."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp.plot._arguments import matplotlib

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font-family: system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }}
h1, p, li {{ overflow-wrap: anywhere; }}
p, ul {{ max-width: 60rem; }}
h2 {{ margin-top: 2.5rem; border-bottom: 1px solid #bbb; }}
figure, .table {{ display: inline-block; vertical-align: top; max-width: 100%; margin: 0.5rem 0; }}
figure {{ width: 38rem; margin-right: 1rem; }}
img {{ width: 100%; }}
figcaption {{ font-size: 0.9rem; color: #444; }}
.table {{ overflow-x: auto; margin-right: 1rem; }}
table {{ border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }}
td, th {{ padding: 0.15rem 0.55rem; text-align: right; border-bottom: 1px solid #ddd; }}
th:first-child {{ text-align: left; min-width: 6rem; max-width: 22rem; overflow-wrap: anywhere; }}
tbody th {{ font-weight: normal; }}
td.marked {{ font-weight: bold; background: #dcebf7; }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


def format_page(title: str, elements: Iterable[str]) -> str:
    return _PAGE.format(title=html.escape(title), body="\n".join(elements))


def format_element(tag: str, text: object, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{html.escape(str(text))}</{tag}>"


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], is_marked: HostArray | None = None
) -> str:
    """A row starts with its name. `is_marked` refers to the first cells after the names."""
    marked = set() if is_marked is None else set(zip(*is_marked.nonzero(), strict=True))
    lines = []
    for row, (name, *cells) in enumerate(rows):
        elements = (
            format_element("td", cell, ' class="marked"' if (row, column) in marked else "")
            for column, cell in enumerate(cells)
        )
        lines.append(f"<tr>{format_element('th', name)}{''.join(elements)}</tr>\n")
    head = f"<thead><tr>{''.join(format_element('th', name) for name in header)}</tr></thead>"
    return f'<div class="table"><table>{head}<tbody>\n{"".join(lines)}</tbody></table></div>'


def render_figure(title: str, caption: str, draw_plot: Callable[[Any], Any]) -> str:
    """Return the plot as an image element, in which an SVG can neither run nor load anything."""
    figure_class = import_optional_dependency("matplotlib.figure", "plot").Figure
    figure, buffer = figure_class((7, 5), layout="constrained"), io.BytesIO()
    # The browser draws the text, so a name may have characters that Matplotlib's font lacks.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "pca_xp", "text.usetex": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from font|Matplotlib currently does not"
        )
        draw_plot(figure.subplots())
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    encoded = base64.b64encode(buffer.getvalue()).decode("ascii")
    image = f'<img alt="{html.escape(title)}" src="data:image/svg+xml;base64,{encoded}">'
    return f"<figure>{image}{format_element('figcaption', f'{title}. {caption}')}</figure>"
