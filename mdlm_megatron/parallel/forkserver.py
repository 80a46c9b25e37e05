"""The first import of the process from which local CPU ranks are forked, and of no other.

A collection in a rank would walk all that the server has imported, and copy every page of it.
"""

import gc
import os

gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
