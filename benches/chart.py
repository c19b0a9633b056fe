"""Speed against memory as an SVG picture, with both axes logarithmic."""

import math

WIDTH, HEIGHT = 760, 400
LEFT, RIGHT, TOP, BOTTOM = 60, 560, 20, 345
COLOURS = ["#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#009e73"]


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def powers_of_two(values: list[float]) -> range:
    return range(math.floor(math.log2(min(values))), math.ceil(math.log2(max(values))) + 1)


def draw(lines: dict[str, list[tuple[float, float]]]) -> str:
    """Each point is MiB and tokens a second."""
    points = [point for line in lines.values() for point in line]
    across, up = (powers_of_two([point[axis] for point in points]) for axis in (0, 1))

    def x_of(mib: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(mib) - across[0]) / (len(across) - 1)

    def y_of(rate: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log2(rate) - up[0]) / (len(up) - 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}">',
        "<style>text { font: 13px sans-serif }</style>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text((LEFT + RIGHT) / 2, HEIGHT - 12, "memory: our budget, or a peer's peak resident set"),
        f'<g transform="rotate(-90)">{text(-(TOP + BOTTOM) / 2, 16, "tokens a second")}</g>',
    ]
    for mib in (2**power for power in across):
        parts.append(f'<path d="M{x_of(mib):.0f} {TOP}V{BOTTOM}" stroke="#ddd"/>')
        label = f"{mib} MiB" if mib < 1024 else f"{mib // 1024} GiB"
        parts.append(text(x_of(mib), BOTTOM + 18, label))
    for rate in (2**power for power in up):
        parts.append(f'<path d="M{LEFT} {y_of(rate):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(
            text(LEFT - 8, y_of(rate) + 4, f"{rate:.2g}" if rate < 1 else f"{rate}", "end")
        )
    for index, ((name, line), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        places = [(round(x_of(mib)), round(y_of(rate))) for mib, rate in line]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        key = (RIGHT + 24, TOP + 10 + 22 * index)
        parts += [f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"/>' for x, y in [*places, key]]
        parts.append(text(key[0] + 12, key[1] + 4, name, "start"))
    return "\n".join([*parts, "</svg>\n"])
