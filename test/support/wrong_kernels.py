"""Makes one of torch's own kernels wrong for a while, to test the code that has to notice."""

import contextlib
import warnings

import torch
from torch.utils._pytree import tree_leaves


@contextlib.contextmanager
def replaced_kernel(name, key, replacement):
    """Run `replacement(kernel, *args, **kwargs)` for an operator and dispatch key, where `kernel` is torch's own."""
    original = torch.library.get_kernel(name, torch._C._parse_dispatch_key(key))

    def kernel(keys, *args, **kwargs):
        return replacement(lambda *args, **kwargs: original.call_boxed(keys, *args, **kwargs), *args, **kwargs)

    with torch.library._scoped_library(name.split("::")[0], "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The dispatcher warns that a kernel is overridden.
            library.impl(name, kernel, key, with_keyset=True)
        yield


def wrong_kernel(name, dtype=torch.float64):
    """Make the results of an ATen operator 5% too large, where they have this dtype.

    verify() compares our kernels with torch's in float64. So to verify(), a wrong float64 kernel looks exactly like a
    wrong kernel of ours, and nothing else in a float32 model is changed.
    """

    def too_large(kernel, *args, **kwargs):
        results = kernel(*args, **kwargs)
        for result in tree_leaves(results):
            if result is not None and result.dtype == dtype:
                result.div_(1 / 1.05)
        return results

    return replaced_kernel(f"aten::{name}", "CPU", too_large)
