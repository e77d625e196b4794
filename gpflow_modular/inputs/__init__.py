"""Read inputs as people hold them: any library's table, and any kind of number or time."""

from .cells import Array, as_array, as_numbers
from .matrix import Columns, read_inputs, read_tensor, spread
from .tables import Table, as_table, check_alignment, is_lazy

__all__ = [
    "Array",
    "Columns",
    "Table",
    "as_array",
    "as_numbers",
    "as_table",
    "check_alignment",
    "is_lazy",
    "read_inputs",
    "read_tensor",
    "spread",
]
