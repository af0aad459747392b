"""Where a placed kernel has put everything in its shared memory."""

from __future__ import annotations

from tirsched import ir
from tirsched.hardware.synchronisation import MBARRIER_BYTES
from tirsched.ir import layout

Tenant = ir.Buffer | ir.Ring
LEAST_ALIGNMENT = 16


def tenants(launch: ir.Launch) -> list[Tenant]:
    """What needs shared memory: the shared buffers, and the rings for their mbarriers."""
    stmts = list(ir.walk(launch))
    buffers = [s.buffer for s in stmts if isinstance(s, ir.Allocate) and s.buffer.is_shared]
    rings = [s.ring for s in stmts if isinstance(s, ir.Handoff | ir.BulkCopy) and s.ring]
    return [*buffers, *dict.fromkeys(rings)]


def size(tenant: Tenant) -> int:
    """In bytes."""
    if isinstance(tenant, ir.Ring):
        return 2 * tenant.slots * MBARRIER_BYTES
    return layout.size_in_bytes(tenant) or 0


def alignment(tenant: Tenant) -> int:
    return MBARRIER_BYTES if isinstance(tenant, ir.Ring) else layout.alignment(tenant)


def spans(launch: ir.Launch) -> dict[Tenant, range]:
    """The bytes of each tenant that has been given some."""
    allocations = (s for s in ir.walk(launch) if isinstance(s, ir.Allocate) and s.buffer.is_shared)
    offsets: dict[Tenant, int] = {
        s.buffer: s.pool_offset for s in allocations if s.pool_offset is not None
    }
    offsets.update(launch.rings)
    return {tenant: range(start, start + size(tenant)) for tenant, start in offsets.items()}


def pool_bytes(launch: ir.Launch) -> int:
    end = max((span.stop for span in spans(launch).values()), default=0)
    return layout.round_up(end, LEAST_ALIGNMENT)
