"""Python imports this at the start of a process under `run`, and of each child that inherits its environment.

A child may be any Python, so this file keeps to the syntax of Python 2.7 and to modules that `site` has imported.
"""

import os
import sys

# Another environment has another torch, and another version cannot load this environment's.
if os.environ.get("_TORCH_MKLDNN_EXT_PYTHON") == sys.prefix + " " + sys.version:
    __import__("_torch_mkldnn_ext_starter").install()

# The environment's own sitecustomize takes this one's place. If there is none, `site` ignores the ImportError.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
this = sys.modules.pop(__name__)  # Python 2 clears the globals of a module that nothing refers to.
__import__(__name__)
