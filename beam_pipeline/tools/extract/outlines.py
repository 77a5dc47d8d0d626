"""Turns a mask of any shape into one polygon, which is all that a line of YOLO can hold."""

import numpy as np


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """Returns the outlines of a mask's parts and holes, each as an array of x and y.

    They follow the edges of the pixels, so filling them by the even-odd rule gives the mask back.
    """
    padded = np.pad(mask != 0, 1)
    # An outline turns wherever one or three of the four pixels around a point are set.
    is_corner = padded[:-1, :-1] ^ padded[:-1, 1:] ^ padded[1:, :-1] ^ padded[1:, 1:]
    ys, xs = np.nonzero(is_corner)
    # Along a row, the corners pair up as the ends of edges, so the partner of corner `n` is
    # `n ^ 1`. They do the same down a column.
    by_column = np.lexsort((ys, xs))
    vertical_partners = np.empty_like(by_column)
    vertical_partners[by_column[0::2]] = by_column[1::2]
    vertical_partners[by_column[1::2]] = by_column[0::2]
    partners = vertical_partners.tolist()

    points = np.column_stack([xs, ys])
    is_visited = [False] * len(points)
    outlines = []
    for corner in range(len(points)):
        outline = []
        while not is_visited[corner]:
            is_visited[corner] = True
            is_visited[corner ^ 1] = True
            outline += [corner, corner ^ 1]
            corner = partners[corner ^ 1]
        if outline:
            outlines.append(points[outline])
    return outlines


def join(outlines: list[np.ndarray]) -> np.ndarray:
    """Returns one polygon that goes round all outlines, with a short bridge to each and back."""
    joined, *others = outlines
    for outline in others:
        near = _nearest(joined, outline[0])
        entry = _nearest(outline, joined[near])
        near = _nearest(joined, outline[entry])
        detour = [outline[entry:], outline[: entry + 1]]
        joined = np.concatenate([joined[: near + 1], *detour, joined[near:]])
    return joined


def _nearest(points: np.ndarray, point: np.ndarray) -> int:
    return int(np.hypot(points[:, 0] - point[0], points[:, 1] - point[1]).argmin())
