"""What was measured, and how it stands against its targets."""

import statistics
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

OURS = "cubepy"
_SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "MiB": 2**-20}  # any other unit is work per second


class Target(NamedTuple):
    """The best of these peers' costs, over ours, should be at least `ratio`."""

    peers: tuple[str, ...]
    ratio: float | None


@dataclass
class Row:
    name: str
    costs: dict[str, float]  # seconds or bytes, by contender
    targets: list[Target] = field(default_factory=list)
    unit: str = "ms"
    work: float = 0.0
    group: str | None = None  # the rows of a group meet their one target in the geometric mean
    kind: str = ""
    device: str = ""

    def as_json(self):
        return asdict(self)

    @classmethod
    def from_json(cls, fields):
        return cls(**{**fields, "targets": [Target(*target) for target in fields["targets"]]})

    def figure(self, contender):
        cost = self.costs[contender]
        value = cost * _SCALES[self.unit] if self.unit in _SCALES else self.work / cost
        return f"{value:,.{2 if value < 10 else 1}f} {self.unit}"

    def best(self, target):
        """Which of the target's peers did best, or None if none ran."""
        return min((peer for peer in target.peers if peer in self.costs), key=self.costs.get, default=None)

    def ratio(self, peer):
        return self.costs[peer] / self.costs[OURS]


def _verdict(ratio, wanted):
    return ["", ""] if wanted is None else [f"{wanted:.2f}", "met" if ratio >= wanted else "MISSED"]


def _lines(row):
    """One for each peer, those with a target first."""
    wanted = {} if row.group else {row.best(target): target.ratio for target in row.targets}
    peers = sorted(set(row.costs) - {OURS}, key=lambda peer: (wanted.get(peer) is None, row.costs[peer]))
    ours = [row.name, row.kind, row.figure(OURS)]
    for peer in peers:
        yield [*ours, peer, row.figure(peer), f"{row.ratio(peer):.3f}", *_verdict(row.ratio(peer), wanted.get(peer))]
        ours = ["", "", ""]
    if not peers:
        yield [*ours, "", "", "", "", ""]


def _means(rows):
    groups = {}
    for row in rows:
        if row.group and (peer := row.best(row.targets[0])):
            groups.setdefault((row.group, row.kind, peer, row.targets[0].ratio), []).append(row.ratio(peer))
    for (group, kind, peer, wanted), ratios in groups.items():
        mean = statistics.geometric_mean(ratios)
        yield [f"{group}, geometric mean of {len(ratios)}", kind, "", peer, "", f"{mean:.3f}", *_verdict(mean, wanted)]


def table(rows):
    """As lines of Markdown, padded to be read as text too."""
    cells = [["Case", "Device", OURS, "Peer", "Its figure", "Ratio", "Target", ""]]
    cells += [*(line for row in rows for line in _lines(row)), *_means(rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map("{:{}{}}".format, line, "<<><>>><", widths)) + " |" for line in cells]
