"""The libraries that the fork server of `forked_command` imports once for all runs."""

import gc
from importlib import import_module

from facecli.inference.runtime import get_core

for module_name in (
    *("av", "cv2", "lxml.etree", "matplotlib.figure", "PIL.Image", "PIL.ImageDraw", "rich.table"),
    *("sklearn.decomposition", "sklearn.linear_model", "sqlite3"),
):
    import_module(module_name)
get_core()
gc.freeze()
