"""Imported by the fork server of `shared_nodes`, to load all that the camera processes share."""

import gc

from floorflow_common.system import trim_heap

from .precompile import precompile_simulated_node

precompile_simulated_node()
gc.collect()
gc.freeze()  # A later collection would write to every object, and so copy its page.
trim_heap()
