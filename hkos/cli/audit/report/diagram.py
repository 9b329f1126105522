"""Lays out a graph of causes: a step a row, in order of time, with an arc for each link."""

from msgspec import Struct

from hkos_userland.forensics.causes.graph import Graph, Step

ROW, GUTTER = 40, 72


class Node(Struct, frozen=True):
    step: Step
    y: int


class Arc(Struct, frozen=True):
    path: str
    basis: str
    carries: bool
    """Whether one of the subject's arguments came this way."""


class Diagram(Struct, frozen=True):
    x: int
    height: int
    nodes: dict[str, Node]
    arcs: list[Arc]


def draw(graph: Graph) -> Diagram:
    nodes = {step.id: Node(step, ROW * n + ROW // 2) for n, step in enumerate(graph.steps)}
    trodden = {hop.link for trail in graph.trails for hop in trail.hops}
    arcs = []
    for link in sorted(graph.links, key=trodden.__contains__):
        start, end = nodes[link.cause].y, nodes[link.effect].y
        half = abs(end - start) / 2
        bulge = (GUTTER - 4) * half / (half + 1.5 * ROW)  # A longer arc clears a shorter one.
        path = f"M{GUTTER} {start}A{bulge:.1f} {half} 0 0 {start > end:d} {GUTTER} {end}"
        arcs.append(Arc(path, link.basis, link in trodden))
    return Diagram(GUTTER, ROW * len(nodes), nodes, arcs)
