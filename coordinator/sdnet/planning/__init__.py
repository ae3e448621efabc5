"""The planner: pure functions from a workload and measured devices to a plan.

Nothing here talks to a worker or knows a model. Each module imports only those that are listed before it.

- `splits` and `place` describe which workers a module has, and which ones the user asked for.
- `token_rows` follows the tokens through a graph.
- `pipeline_parallel`, `sequence_parallel` and `patch_parallel` cut one graph, and `cost` counts a graph's work.
- `parts` cuts a whole phase into one graph for each worker.
- `device`, `call_time`, `overlap` and `forecast` predict the time and the memory of a placement.
- `balancing`, `groups`, `reasons` and `search` choose a placement and explain it, and `patches_advice` adds to that.
"""

from sdnet.planning.place import Place, parse_place
from sdnet.planning.search import Plan
from sdnet.planning.splits import Placement

__all__ = ["Place", "Placement", "Plan", "parse_place"]
