"""From the float32 residuals of a linearization to those of its products in float16."""

from collections.abc import Callable

from hvp._compiler.ir.graph import Graph
from hvp._compiler.ir.loops import close, open_as_written
from hvp._compiler.passes.product.stacks import has_scans
from hvp._compiler.passes.stage.float16 import Narrowed, narrow
from hvp._compiler.plan.report import MemoryPlan


def narrow_in_loops(
    product: Graph, vector_count: int, memory: MemoryPlan, restack: Callable[[Graph], Graph]
) -> Narrowed | None:
    """`narrow`, reaching into the outermost scans. `restack` opens them, if they are kept."""
    if not has_scans(product):
        return narrow(product, vector_count)
    if memory == "recompute":
        return narrow(open_as_written(product), vector_count)
    found = narrow(restack(product), vector_count)
    # Residuals are narrowed where they are read. This moves that out of the products.
    return found and found._replace(half=close(restack(found.half)))
