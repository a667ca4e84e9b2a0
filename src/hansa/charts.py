"""Line charts as SVG, drawn by leather. They need no script or style sheet, and take the page's text colour."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias
from xml.etree import ElementTree

import leather
from markupsafe import Markup

Span: TypeAlias = tuple[float, float]

# Okabe and Ito's hues, at a lightness that shows on white and on black. Dashes tell the lines apart too.
COLOURS = ("#2b7fd4", "#dd7a0b", "#12a07a", "#c866a5", "#8a8f98", "#b39a00", "#3fb0d8", "#d8502a")
DASHES = ("none", "7 3", "2 3", "10 3 2 3", "4 4", "14 4", "2 2 7 2", "1 5")
GREY = 4

_WIDTH, _HEIGHT = 440, 300
_VIEW = "16 30 426 252"  # leather's margins and its empty legend are cut off
_BUCKETS = 200
_LARGEST = 1e18  # leather finds no ticks far above this


@dataclass(frozen=True)
class Line:
    """`pen` picks the colour and the dashes. A line with no name is left out of the legend."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    pen: int = 0
    _: KW_ONLY
    dotted: bool = False
    filled: bool = False

    @property
    def colour(self) -> str:
        return COLOURS[self.pen % len(COLOURS)]

    @property
    def dashes(self) -> str:
        return DASHES[(self.pen + self.pen // len(DASHES)) % len(DASHES)]


@dataclass(frozen=True)
class Chart:
    """An axis whose span is not given covers the lines. By default, x counts rounds. `mark` is an x to point out."""

    title: str
    lines: Sequence[Line]
    _: KW_ONLY
    caption: str = ""
    x_name: str = "round"
    y_name: str | None = None
    x_span: Span | None = None
    y_span: Span | None = None
    from_zero: bool = False
    mark: float | None = None

    @property
    def svg(self) -> Markup:
        """Holds no name of a line, so a legend is the page's business."""
        points = [[(x, min(max(y, -_LARGEST), _LARGEST)) for x, y in thinned(line.x, line.y)] for line in self.lines]
        chart = leather.Chart()
        chart.add_x_scale(*self.x_span or (0, max(4, *(own[-1][0] for own in points))))
        y_span = self.y_span or span_of([y for own in points for _, y in own] + [0] * self.from_zero)
        chart.set_y_scale(y_scale := leather.Linear(*y_span))
        if self.mark is not None:
            ends = [(self.mark, y_scale.ticks()[end]) for end in (0, -1)]
            chart.add_series(leather.Series(ends), _Stroke(Line("", [], [], GREY)))
        chart.add_x_axis(name=self.x_name, tick_formatter=_ticks(whole=not self.x_span))
        chart.add_y_axis(name=self.y_name, tick_formatter=_ticks(whole=False))
        for line, own in zip(self.lines, points, strict=True):
            chart.add_series(leather.Series(own), _Stroke(line))
            marked = own if line.dotted or len(own) == 1 else own[-1:] * (not self.x_span)
            chart.add_series(leather.Series(own), _Marks(line, marked))
        root = ElementTree.Element("svg", {"viewBox": _VIEW, "role": "img", "aria-label": self.title, "class": "chart"})
        root.extend(_in_text_colour(chart.to_svg_group(_WIDTH, _HEIGHT)).findall("g"))  # all but the background
        return Markup(ElementTree.tostring(root, "unicode"))


def thinned(x: Sequence[float], y: Sequence[float], buckets: int = _BUCKETS) -> list[tuple[float, float]]:
    """Keeps both ends, and the lowest and highest point of each bucket, so that no spike is lost.

    >>> thinned(range(9), [5, 5, 9, 5, 5, 5, 1, 5, 5], buckets=1)
    [(0, 5), (2, 9), (6, 1), (8, 5)]
    """
    if len(y) <= 2 * buckets + 2:
        return list(zip(x, y, strict=True))
    kept = {0, len(y) - 1}
    for bucket in range(buckets):
        start = bucket * len(y) // buckets
        part = y[start : (bucket + 1) * len(y) // buckets]
        kept |= {start + part.index(min(part)), start + part.index(max(part))}
    return [(x[index], y[index]) for index in sorted(kept)]


def span_of(values: Sequence[float]) -> Span:
    """Covers the values, and is wide enough to have distinct ticks."""
    low, high = (min(max(end, -_LARGEST), _LARGEST) for end in (min(values), max(values)))
    if high - low > max(abs(high) * 0.01, 1 / _LARGEST):
        return low, high
    margin = abs(high) * 0.02 if abs(high) > 1 / _LARGEST else 1.0
    return low - margin * bool(low), high + margin


def ticks_of(values: Sequence[float]) -> list[float]:
    return [float(tick) for tick in leather.Linear(*span_of(values)).ticks()]


def tick_label(value: float) -> str:
    """
    >>> [tick_label(value) for value in (0.25, 2500.0, 40_000.0, 3e6, 2e-7)]
    ['0.25', '2,500', '40k', '3M', '2e-07']
    """
    for least, size, letter in ((1e12, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / size:.5g}{letter}"
    return f"{value + 0:,.5g}"


def _ticks(whole: bool) -> Callable[[Any, int, int], str]:
    return lambda value, _, __: "" if whole and value % 1 else tick_label(float(value))


class _Stroke(leather.Shape):  # type: ignore[misc]
    """Is leather's line, with short coordinates and without a legend."""

    def __init__(self, line: Line) -> None:
        self.line = line

    def validate_series(self, series: Any) -> None:
        pass

    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []

    def to_svg(self, width: float, height: float, x: Any, y: Any, series: Any, palette: Any) -> ElementTree.Element:
        points = [(point.x, point.y) for point in series.data()]
        placed = [(f"{x.project(a, 0, width):.1f}", f"{y.project(b, height, 0):.1f}") for a, b in self._among(points)]
        group = ElementTree.Element("g", {"stroke": self.line.colour, "fill": self.line.colour})
        group.extend(self._elements(placed))
        return group

    def _among(self, points: list[Span]) -> list[Span]:
        return points

    def _elements(self, placed: list[tuple[str, str]]) -> Iterator[ElementTree.Element]:
        style = {"stroke-width": "2", "stroke-linejoin": "round", "stroke-dasharray": self.line.dashes}
        style |= {"fill-opacity": "0.25"} if self.line.filled else {"fill": "none"}
        yield ElementTree.Element("polyline", style, points=" ".join(map(",".join, placed)))


class _Marks(_Stroke):
    def __init__(self, line: Line, marked: list[Span]) -> None:
        self.line, self.marked = line, marked

    def _among(self, points: list[Span]) -> list[Span]:
        return self.marked

    def _elements(self, placed: list[tuple[str, str]]) -> Iterator[ElementTree.Element]:
        return (ElementTree.Element("circle", cx=x, cy=y, r="2.5") for x, y in placed)


def _in_text_colour(group: ElementTree.Element) -> ElementTree.Element:
    """leather's own theme is global, and other users of it may share the process."""
    for text in group.iter("text"):
        kept = {name: value for name, value in text.items() if value and name != "font-family"}
        text.attrib = kept | {"fill": "currentColor", "opacity": "0.72", "font-size": "14"}
    for title in group.iterfind(".//g[@class='axis left']/text"):
        title.set("dy", "-0.4em")
    for line in group.iter("line"):
        line.attrib |= {"stroke": "currentColor", "opacity": "0.13"}
    return group
