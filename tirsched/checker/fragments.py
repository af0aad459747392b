"""A fragment has the layout that its intrinsics need, and a lane touches only its own cells."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Access, Model
from tirsched.checker.faults import Example, Fault, Severity, cell_text, details, who
from tirsched.hardware.contracts import fragment_layouts
from tirsched.ir import fragments
from tirsched.ir.fragments import Fragment


def fragment_faults(model: Model) -> Iterator[Fault]:
    yield from _misplaced_layouts(model)
    yield from layout_faults(model)
    in_kernels = (statement for statement in model.statements if statement.scope.launch)
    accesses = (access for statement in in_kernels for access in statement.accesses)
    yield from islice((fault for access in accesses for fault in _access_faults(access)), 1)


def _misplaced_layouts(model: Model) -> Iterator[Fault]:
    """Anywhere but in registers, the cells of different lanes would share an offset."""
    buffers = [(param, False) for param in model.params if isinstance(param, ir.Buffer)]
    for site in model.sites:
        if isinstance(site.node, ir.Allocate):
            buffers.append((site.node.buffer, site.outside.launch is not None))
    for buffer, is_in_kernel in buffers:
        if buffer.fragment and not (is_in_kernel and buffer.is_fragment):
            summary = f"{buffer.name} has a fragment's layout, but is not in a kernel's registers"
            yield Fault("contract", summary)


def layout_faults(model: Model) -> Iterator[Fault]:
    """For each fragment operand of each call: layout(buffer) serves the record's."""
    uses: dict[ir.Buffer, dict[Fragment, str]] = {}
    for site in model.sites:
        if isinstance(call := site.node, ir.IntrinsicCall) and site.outside.launch:
            for buffer, needed in fragment_layouts(call):
                uses.setdefault(buffer, {}).setdefault(needed, call.intrinsic)
    for buffer, users in uses.items():
        layout = buffer.fragment
        unserved = (needed for needed in users if not (layout and layout.serves(needed)))
        for needed in islice(unserved, 1):
            if layout and layout in users:
                summary = (
                    f"{users[layout]} and {users[needed]} both use {buffer.name}, but "
                    f"{_difference(layout, needed)}; take both from one family, with the same "
                    "shape and operand order"
                )
            else:
                summary = f"{users[needed]} needs {buffer.name} in the layout {needed}"
                summary += f", not {layout}" if layout else ", and it has none"
            yield Fault("contract", summary)


def _difference(one: Fragment, other: Fragment) -> str:
    if one.tile_shape == other.tile_shape:
        return "keep its cells in different lanes and registers"
    shapes = (" × ".join(map(str, layout.tile_shape)) for layout in (one, other))
    return "cut it into fragments of {} and of {} cells".format(*shapes)


def _access_faults(access: Access) -> Iterator[Fault]:
    buffer, statement = access.buffer, access.statement
    if statement.scope.collective:
        # A named value is one of the call's arguments, on which `contracts` makes the lanes agree.
        is_named = buffer in statement.scope.temporaries.values()
        is_named |= statement.is_temporary and access.is_write
        if access.storage.owner and not buffer.is_fragment and not is_named:
            summary = f"a collective cannot use {buffer.name}, which each thread has its own of"
            yield Fault("contract", summary, location=statement.location)
    elif buffer.fragment and not buffer.fragment.opaque:
        yield from _foreign_cells(access, buffer.fragment)
    elif buffer.is_fragment:
        summary = (
            f'{buffer.name} is in scope "{buffer.scope}", which only intrinsics can touch; '
            "tensorize the block, or if the lane layout is published, read whole fragments in "
            "plain loops"
        )
        yield Fault("contract", summary, location=statement.location)


def _foreign_cells(access: Access, layout: Fragment) -> Iterator[Fault]:
    """For each instance of a plain access: lane_of(cell) = thread mod lanes."""
    buffer, statement = access.buffer, access.statement
    lane = statement.scope.thread_index % layout.lanes
    cell = [ir.Var("index") for _ in buffer.shape]
    for region, indices in access.indices:
        values = {var: poly.everywhere(index) for var, index in zip(cell, indices)}
        ((_, holder),) = poly.to_cases(fragments.lane_of(buffer, cell), values)
        if foreign := poly.differing(region, [holder], [lane]):
            example = Example(foreign, statement, *access.dims)
            event = example.access(access)
            witness = example.witness("contract", buffer, indices, event)
            mine, theirs = example.at([lane, holder])
            lines = details(
                witness,
                f"{who(event, witness)} {event.action} {cell_text(witness)}",
                f"it is lane {mine}, and that cell is in a register of lane {theirs}",
            )
            is_real = example.is_exact and not access.unknowns and not statement.is_scatter
            summary = (
                f"a lane {'would' if is_real else 'might'} touch a cell of {buffer.name} that "
                "another holds; plain loops must go over whole fragments, all of one layout"
            )
            severity: Severity = "error" if is_real else "undecided"
            yield Fault("contract", summary, lines, witness, statement.location, severity)
            return
