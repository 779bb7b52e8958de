"""The higher-order operators that loop."""

from typing import Any

from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op, while_loop_stack_output_op

ASSOCIATIVE_SCAN: Any = associative_scan_op
scan_by_halving: Any = generic_associative_scan
SCAN: Any = scan_op
WHILE: Any = while_loop_op
# What autograd makes of a while loop's forward.
STACKING_WHILE: Any = while_loop_stack_output_op
