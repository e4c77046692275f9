"""The page's charts, as inline SVG. Colours come from the page's style sheet."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from localneuron.analysis.check.markup import Markup, tag
from localneuron.analysis.check.text import innermost_place
from localneuron.analysis.units import in_bytes, percent, rounded

_WIDTH, _HEIGHT = 520, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 500, 14, 188
_SMALLEST_ERROR, _LARGEST_ERROR = 1e-5, 10.0

Scale = Callable[[float], float]
Ticks = Sequence[tuple[float, str]]  # Each position on the page, with its label.


def _linear(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: round(start + (end - start) * (value - low) / ((high - low) or 1), 1)


def _logarithmic(low: float, high: float, start: float, end: float) -> Scale:
    scale = _linear(math.log(low), math.log(high), start, end)
    return lambda value: scale(math.log(min(max(value, low), high)))


def _chart(
    label: str, x_title: str, x_ticks: Ticks, y_ticks: Ticks, *marks: Any, grid: bool = True
) -> Markup:
    return tag(
        "svg",
        [tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid") for y, _ in y_ticks if grid],
        [tag("text", text, x=_LEFT - 8, y=y + 4, text_anchor="end") for y, text in y_ticks],
        [tag("text", text, x=x, y=_BOTTOM + 17, text_anchor="middle") for x, text in x_ticks],
        tag("text", x_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 5, text_anchor="middle"),
        *marks,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=label,
    )


def _time_ticks(profile: dict[str, Any]) -> Ticks:
    x = _linear(0, 4, _LEFT, _RIGHT)
    return [(x(i), rounded(profile["device_ms"] * i / 4)) for i in range(5)]


def _area(values: Sequence[float], y: Scale, kind: str) -> Markup:
    x = _linear(0, len(values), _LEFT, _RIGHT)
    steps = "".join(f"V{y(value)}H{x(i + 1)}" for i, value in enumerate(values))
    return tag("path", d=f"M{_LEFT},{y(0)}{steps}V{y(0)}Z", class_=kind)


def memory(profile: dict[str, Any]) -> Markup:
    curve = profile["memory_curve"]
    step = 2 ** math.ceil(math.log2(max(curve) * 1.05 / 4))
    y = _linear(0, 4 * step, _BOTTOM, _TOP)
    ticks = [(y(i * step), in_bytes(i * step)) for i in range(5)]
    held = profile["hbm_bytes"] - profile["hbm_categories"]["scratchpad"]
    marks = _area(curve, y, "scalar"), _area([held], y, "tensor")
    return _chart("Memory curve", "ms into one execution", _time_ticks(profile), ticks, *marks)


def timeline(profile: dict[str, Any]) -> Markup:
    lanes = {
        name: shares for name, shares in profile["timeline"].items() if name != "collectives" or any(shares)
    }
    height = (_BOTTOM - _TOP) / len(lanes)
    marks, ticks = [], []
    for row, (name, shares) in enumerate(lanes.items(), 1):
        base = _TOP + row * height
        y = _linear(0, 1, base, base - height + 6)
        marks += [_area([1], y, "track"), _area(shares, y, name)]
        ticks.append((base - height / 2 + 3, name))
    return _chart("Engine timeline", "ms into one execution", _time_ticks(profile), ticks, marks, grid=False)


def roofline(profile: dict[str, Any], instance: dict[str, Any]) -> Markup:
    peak, bandwidth = instance["peak_flops"], instance["peak_hbm_bytes_per_second"]
    x, y = _logarithmic(0.1, 1e4, _LEFT, _RIGHT), _logarithmic(1e10, 3e14, _BOTTOM, _TOP)
    roof = f"M{x(0.1)},{y(0.1 * bandwidth)}L{x(peak / bandwidth)},{y(peak)}H{_RIGHT}"
    dots = [
        tag(
            "circle",
            tag("title", f"{layer['name']}: {rounded(layer['ms'])} ms, bound by {layer['bound']}"),
            cx=x(layer["flops"] / max(layer["hbm_bytes"], 1)),
            cy=y(layer["flops"] / layer["ms"] * 1e3),
            r=round(3 + 9 * math.sqrt(layer["ms"] / profile["device_ms"]), 1),
            class_=f"dot {layer['bound']}",
        )
        for layer in profile["layers"]
        if layer["flops"] and layer["ms"]
    ]
    x_ticks = [(x(10.0**power), f"{10.0**power:,g}") for power in range(-1, 5)]
    y_ticks = [(y(10.0**power), f"{10.0 ** (power - 12):g} TF/s") for power in range(10, 15)]
    return _chart(
        "Roofline",
        "FLOPs for each byte of HBM traffic",
        x_ticks,
        y_ticks,
        tag("path", d=roof, class_="roof"),
        dots,
    )


def drift(measured: dict[str, Any]) -> Markup:
    layers = measured["layers"]
    x, y = (
        _linear(0, len(layers), _LEFT, _RIGHT),
        _logarithmic(_SMALLEST_ERROR, _LARGEST_ERROR, _BOTTOM, _TOP),
    )
    width = (_RIGHT - _LEFT) / len(layers)
    bars = []
    for position, layer in enumerate(layers):
        top = min(y(_LARGEST_ERROR if layer["error"] is None else layer["error"]), _BOTTOM - 1)
        title = tag("title", f"{innermost_place(layer['source'])}: {percent(layer['error'])}")
        kind = "culprit" if position == measured["culprit"] else "tensor"
        size = {"width": round(width * 0.8, 2), "height": round(_BOTTOM - top, 1)}
        bars.append(tag("rect", title, x=x(position + 0.1), y=top, **size, class_=kind))
    x_ticks = [(x(i + 0.5), str(i + 1)) for i in range(0, len(layers), math.ceil(len(layers) / 8))]
    y_ticks = [(y(10.0**power), f"{10.0 ** (power + 2):,g}%") for power in range(-5, 2)]
    return _chart("Drift by layer", "layers, in the order that they run", x_ticks, y_ticks, bars)
