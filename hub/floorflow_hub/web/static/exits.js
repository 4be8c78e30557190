// Geometry of queue exits. The rule is that of `trace_exit` in core/exits.py.

/** Returns the point of `outline` nearest to [x, y], and its distance along the outline. */
export function projectOntoOutline(outline, [x, y]) {
  let nearest = { distance: Number.POSITIVE_INFINITY };
  let sideOffset = 0;
  for (const [index, [x1, y1]] of outline.entries()) {
    const [x2, y2] = outline[(index + 1) % outline.length];
    const length = Math.hypot(x2 - x1, y2 - y1);
    const dotProduct = (x - x1) * (x2 - x1) + (y - y1) * (y2 - y1);
    const fraction = Math.min(Math.max(dotProduct / length ** 2 || 0, 0), 1);
    const point = [x1 + fraction * (x2 - x1), y1 + fraction * (y2 - y1)];
    const distance = Math.hypot(point[0] - x, point[1] - y);
    if (distance < nearest.distance) {
      nearest = { point, distance, offset: sideOffset + fraction * length };
    }
    sideOffset += length;
  }
  return nearest;
}

/** Returns the vertices of the shorter path along `outline` between the two `ends`. */
export function traceExit(outline, ends) {
  let perimeter = 0;
  const corners = outline.map((point, index) => {
    const [x, y] = outline[(index + 1) % outline.length];
    const corner = { point, offset: perimeter };
    perimeter += Math.hypot(x - point[0], y - point[1]);
    return corner;
  });
  const computeArcLength = (from, to) => (to.offset - from.offset + perimeter) % perimeter;
  const [first, second] = ends.map((end) => projectOntoOutline(outline, end));
  const [start, end] =
    computeArcLength(first, second) <= perimeter / 2 ? [first, second] : [second, first];
  const innerCorners = corners
    .filter((corner) => computeArcLength(start, corner) < computeArcLength(start, end))
    .sort((a, b) => computeArcLength(start, a) - computeArcLength(start, b));
  return [start, ...innerCorners, end].map(({ point }) => point);
}

/** Returns the two ends of each of a queue's exits. */
export const listExits = (queue) => [queue.exit, ...(queue.other_exits ?? [])];
