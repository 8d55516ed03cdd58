"""Builds the report for a profile."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

from dryfit._commands.profile.result import Layer, Profile, WorkCounts
from dryfit._report import units
from dryfit._report.charts import PALETTE
from dryfit._report.document import Document, Table, document_for, shortened
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

View = Literal["module", "operator"]
_ROWS_BY_DEFAULT = 40
_BARS = 14


@dataclass
class _Node:
    layer: Layer
    children: list["_Node"] = field(default_factory=list)

    def folding_key(self) -> tuple[Any, ...]:
        """Return a key that is equal for subtrees whose rows look the same, so that siblings can be folded."""
        layer = self.layer
        own = (layer.kind, layer.params, layer.forward_flops, layer.backward_flops, layer.output_shapes[:1])
        return (own, [(child.label, child.folding_key()) for child in self.children])

    @property
    def label(self) -> str:
        return self.layer.name.rpartition(".")[2]


@dataclass
class _ModuleRow:
    """A row of the module table. `copies` counts the layer within its parent, and `total_copies` within the model."""

    layer: Layer
    label: str
    copies: int
    total_copies: int


def _tree(layers: list[Layer]) -> _Node:
    path: list[_Node] = []
    for layer in layers:
        node = _Node(layer)
        del path[layer.depth :]
        if path:
            path[-1].children.append(node)
        path.append(node)
    return path[0]


def _folded(node: _Node, total_copies: int = 1) -> Iterator[_ModuleRow]:
    def key(child: _Node) -> Any:
        return child.folding_key() if child.label[-1:].isdigit() else child.label

    for _, group in groupby(node.children, key):
        first, *others = group
        label = f"{first.label}–{others[-1].label}" if others else first.label
        copies = len(others) + 1
        yield _ModuleRow(first.layer, label, copies, total_copies * copies)
        yield from _folded(first, total_copies * copies)


def _rows(profile: Profile, depth: int | None) -> list[_ModuleRow]:
    root = _tree(profile.layers)
    rows = [_ModuleRow(root.layer, "(model)", 1, 1), *_folded(root)]
    if depth is None:
        depths = sorted(row.layer.depth for row in rows)
        depth = max(depths[_ROWS_BY_DEFAULT] - 1, 1) if len(depths) > _ROWS_BY_DEFAULT else depths[-1]
    return [row for row in rows if row.layer.depth <= depth]


def _cost_cells(profile: Profile, cost: WorkCounts, copies: int = 1) -> dict[str, str]:
    cells = {"Forward": units.flops(cost.forward_flops) if cost.forward_flops else ""}
    if profile.workload.mode == "train":
        cells["Backward"] = units.flops(cost.backward_flops) if cost.backward_flops else ""
    cells["FLOP %"] = units.share(cost.flops_share * copies)
    cells["Moved"] = units.size(cost.bytes_moved) if cost.bytes_moved else ""
    cells["Moved %"] = units.share(cost.bytes_share * copies)
    if cost.seconds is not None:
        cells["Time"] = units.duration(cost.seconds) if cost.seconds else ""
    return cells


def _table(title: str, rows: list[dict[str, str]], text_columns: tuple[int, ...], caption: str = "") -> Table:
    return Table(title, list(rows[0]) if rows else [], [list(row.values()) for row in rows], text_columns, caption)


def _module_table(profile: Profile, depth: int | None) -> Table:
    rows = _rows(profile, depth)
    cells = [
        {
            "Module": " " * row.layer.depth + row.label + (f" ×{row.copies}" if row.copies > 1 else ""),
            "Kind": row.layer.kind,
            "Output": units.shape(row.layer.output_shapes[0]) if row.layer.output_shapes else "",
            "Params": (units.count(row.layer.params) if row.layer.params else "")
            + ("*" if row.layer.shares_params else ""),
            "Param %": units.share(row.layer.params_share * row.total_copies),
            **_cost_cells(profile, row.layer, row.total_copies),
        }
        for row in rows
    ]
    notes = []
    if any(row.copies > 1 for row in rows):
        notes.append("In a repeated block, figures are for one copy and shares for all.")
    if any(row.layer.shares_params for row in rows):
        notes.append("* Tied: counted once in the total.")
    if max(row.layer.depth for row in rows) < max(layer.depth for layer in profile.layers):
        notes.append("--depth shows more.")
    return _table("By module", cells, (0, 1, 2), " ".join(notes))


def _operator_table(profile: Profile) -> Table:
    cells = [
        {"Operator": row.name, "Kind": row.kind, "Calls": f"{row.calls:,}", **_cost_cells(profile, row)}
        for row in profile.operators
    ]
    return _table("By operator", cells, (0, 1))


@view_of(Profile)
def profile_document(profile: Profile, by: View = "module", depth: int | None = None) -> Document:
    document = document_for(profile, "parameters and FLOPs")
    params = f"{profile.params:,} ({units.size(profile.param_bytes)})"
    if profile.active_params != profile.params:
        params += f", {profile.active_params:,} active for each token"
    if profile.trainable_params != profile.params:
        params += f", {profile.trainable_params:,} trainable"
    document.headline = [("Parameters", params), ("Forward FLOPs", _exact(profile.forward_flops))]
    if profile.workload.mode == "train":
        document.headline.append(("Backward FLOPs", _exact(profile.backward_flops)))
    document.headline += [
        ("Convention", profile.flop_convention),
        (
            "Other work",
            f"{units.flops(profile.elementwise_flops)} elementwise; {units.size(profile.bytes_moved)} moved",
        ),
    ]
    document.tables = [_module_table(profile, depth) if by == "module" else _operator_table(profile)]
    document.records = [row.model_dump() for row in (profile.layers if by == "module" else profile.operators)]
    document.chart = lambda axes: _draw(axes, profile)
    return document


def _exact(flops: int) -> str:
    return f"{flops:,} ({units.flops(flops)}FLOP)" if flops >= 1000 else str(flops)


def _draw(axes: "Axes", profile: Profile) -> None:
    shown = sorted(profile.operators, key=lambda row: -max(row.flops_share, row.bytes_share))[:_BARS]
    for offset, label, color in ((-0.2, "flops_share", PALETTE[0]), (0.2, "bytes_share", PALETTE[1])):
        shares = [100 * getattr(row, label) for row in shown]
        name = "FLOPs" if label == "flops_share" else "bytes moved"
        axes.barh([index + offset for index in range(len(shown))], shares, 0.4, color=color, label=name)
    axes.set_yticks(range(len(shown)), [shortened(row.name.removeprefix("aten.")) for row in shown])
    axes.invert_yaxis()
    axes.set_xlabel("Share of the model's total (%)")
    axes.legend(loc="lower right")
