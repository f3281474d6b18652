"""Prints docs/performance.svg, from the table of goals in docs/performance.md."""

from __future__ import annotations

import html
import math
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
TICKS = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]
LEFT, STEP, ROW, TOP = 380, 56, 22, 46
MET, MISSED = "#0b6e4f", "#c2410c"


def goals() -> list[tuple[str, float, float]]:
    """Each row's label, ratio and goal."""
    section = PAGE.read_text(encoding="utf-8").split("\n## ")[1]
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:2] == "| "]
    return [(f"{measure} / {against}", float(ratio), float(goal)) for measure, against, ratio, _, goal in rows[1:]]


def place(share: float) -> int:
    return round(LEFT + STEP * math.log2(share / TICKS[0]))


def text(x: int, y: int, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(words)}</text>'


def main() -> None:
    rows = goals()
    width, height = place(TICKS[-1]) + STEP, TOP + ROW * len(rows) + 10
    font = 'font-family="sans-serif" font-size="12"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>')
    print(f'<rect width="{width}" height="{height}" fill="white"/>')
    print(text(place(1), 16, "middle", "Each ratio as a multiple of its goal"))
    for tick in TICKS:
        print(text(place(tick), TOP - 10, "middle", "goal" if tick == 1 else f"{tick:g}"))
        print(f'<path d="M{place(tick)} {TOP - 4}V{height - 6}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
    for number, (label, ratio, goal) in enumerate(rows):
        x, y, colour = place(ratio / goal), TOP + ROW * number + ROW // 2, MET if ratio >= goal else MISSED
        print(text(LEFT - 10, y + 4, "end", label))
        print(f'<path d="M{place(1)} {y}H{x}" stroke="{colour}"/><circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
        print(text(x + 8, y + 4, "start", f"{ratio:g}x") if ratio >= goal else text(x - 8, y + 4, "end", f"{ratio:g}x"))
    print("</svg>")


if __name__ == "__main__":
    main()
