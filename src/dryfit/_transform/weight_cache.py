"""The bytes that a trace's matrices take once they are loaded from an MLC weight cache."""

from dryfit._ir.flops import product_of
from dryfit._ir.trace import Trace
from dryfit._transform.cache_families import FAMILIES, ROUTER
from dryfit._transform.cache_schemes import CacheScheme
from dryfit._transform.weight_products import WeightUses


def cached_bytes(trace: Trace, uses: WeightUses, scheme: CacheScheme) -> dict[int, int]:
    """Return each matrix's bytes, by parameter. Groups run along the dimension that its product sums over."""
    columns = {number: trace.parameters[number].spec.shape[-1] for number in uses.tables}
    for index, product in uses.products.items():
        if product.parameter not in columns and not ROUTER.search(trace.parameters[product.parameter].name):
            columns[product.parameter] = product_of(trace.ops[index].kernel).k
    classes = {module.kind for module in trace.modules}
    copies_head = any(family.copies_tied_head and family.class_name in classes for family in FAMILIES.values())
    sizes = {}
    for number, width in columns.items():
        spec = trace.parameters[number].spec
        arrays = scheme.arrays(spec.numel // max(width, 1), width) if scheme.bits else (spec,)
        is_stored_twice = copies_head and number in uses.tables & uses.heads
        sizes[number] = sum(array.nbytes for array in arrays) * (2 if is_stored_twice else 1)
    return sizes
