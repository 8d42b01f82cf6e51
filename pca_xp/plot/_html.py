"""A self-contained HTML page."""

import base64
import html
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pca_xp._core.dtype_limits import HostArray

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


class Page:
    """A sequence of elements. Every method escapes the text that it is given."""

    def __init__(self) -> None:
        self._elements: list[str] = []

    def render_html(self, title: str) -> str:
        return _PAGE.format(title=html.escape(title), body="\n".join(self._elements))

    def add_text(self, tag: str, text: str) -> None:
        self._elements.append(_format_elements(tag, [text]))

    def add_list(self, items: Iterable[str]) -> None:
        self._elements.append(f"<ul>{_format_elements('li', items)}</ul>")

    def add_table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        is_marked: HostArray | None = None,
    ) -> None:
        """A row starts with its name. `is_marked` refers to the first cells after the names."""
        marked = set() if is_marked is None else set(zip(*is_marked.nonzero(), strict=True))
        body = ""
        for row, (name, *cells) in enumerate(rows):
            body += f"<tr>{_format_elements('th', [name])}"
            for column, cell in enumerate(cells):
                body += _format_elements(
                    "td", [cell], ' class="marked"' * ((row, column) in marked)
                )
            body += "</tr>\n"
        head = f"<thead><tr>{_format_elements('th', header)}</tr></thead>"
        self._elements.append(
            f'<div class="table"><table>{head}<tbody>\n{body}</tbody></table></div>'
        )

    @contextmanager
    def add_figure(self, title: str, caption: str) -> Iterator[Axes]:
        """Yield axes, then add them as an image, in which an SVG cannot run or load anything."""
        figure, buffer = Figure((7, 5), layout="constrained"), io.BytesIO()
        # The browser draws the text, so a name may have characters that Matplotlib's font lacks.
        settings = {"svg.fonttype": "none", "svg.hashsalt": "pca_xp", "text.usetex": False}
        with rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Glyph .* missing from font|Matplotlib currently does not"
            )
            yield figure.subplots()
            figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
        encoded = base64.b64encode(buffer.getvalue()).decode("ascii")
        image = f'<img alt="{html.escape(title)}" src="data:image/svg+xml;base64,{encoded}">'
        caption = _format_elements("figcaption", [f"{title}. {caption}"])
        self._elements.append(f"<figure>{image}{caption}</figure>")


def _format_elements(tag: str, texts: Iterable[str], attributes: str = "") -> str:
    return "".join(f"<{tag}{attributes}>{html.escape(str(text))}</{tag}>" for text in texts)
