"""float32 master weights for low-precision parameters, around any ``torch.optim`` optimizer.

The wrapper and the wrapped optimizer share one set of parameter groups and one state, which name the model's own
parameters whenever user code can look: in schedulers, step hooks and closures. The masters stand in for the parameters
only while the wrapped optimizer's own code runs.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ._optim.accumulation import accumulate_in_float32, take_gradient
from ._optim.float32 import LOW_PRECISION, dense, follow, same, widen

_KEY = "master_weights"
_FORMAT_VERSION = 1
_STATE_KEY = "master_weight"  # where a distributed checkpoint has the master, in its parameter's state


def _shared(name: str) -> Any:
    """An attribute of the wrapped optimizer, looked up each time because ``load_state_dict`` rebinds it."""
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
        lambda self: delattr(self._inner, name),
    )


def _checkpoint_function() -> str | None:
    """Return the name of the function of torch.distributed.checkpoint that called our caller, if one did.

    That library drops all but the state and the groups from a state dict, so for it each master has to travel in its
    parameter's state. It has no hook to say that it is the one asking, which leaves only the call stack.
    """
    frame = sys._getframe(2)
    is_checkpoint = frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
    return frame.f_code.co_name if is_checkpoint else None


class _MasterWeights(Optimizer):
    param_groups = _shared("param_groups")
    defaults = _shared("defaults")
    # GradScaler sets these two for the length of a fused step.
    grad_scale = _shared("grad_scale")
    found_inf = _shared("found_inf")

    _inner: Optimizer
    _masters: dict[Tensor, Tensor]
    _nodes: list[object]  # what `accumulate_in_float32` returns, which has to be kept alive

    def __init__(self, inner: Optimizer) -> None:
        # Optimizer.__init__ would replace the groups and the state that this object shares.
        self.__setstate__({"_inner": inner, "_masters": {}})
        self._track_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return {"_inner": self._inner, "_masters": self._masters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        inner = state["_inner"]
        step_hooks = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
        super().__setstate__(state | {name: getattr(inner, name) for name in step_hooks if hasattr(inner, name)})
        _wrappers[id(inner)] = self
        self._nodes = []
        self._track_gradients()

    @property
    def state(self) -> Any:
        # That function learns from the live state which keys to load, so it has to find the masters' key there.
        if _checkpoint_function() != "_unflatten_optim_state_dict":
            return self._inner.state
        return defaultdict(dict, _state_with_masters(self._inner.state, self._masters))

    @state.setter
    def state(self, value: Any) -> None:
        self._inner.state = value

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler cannot unscale float16 gradients, so it has to leave them to a fused step on the masters.

        Otherwise it unscales first, which Lightning needs if it is to clip.
        """
        fused = getattr(self._inner, "_step_supports_amp_scaling", False)
        return fused and any(param.dtype == torch.float16 for param in self._parameters())

    def __repr__(self) -> str:
        return f"master_weights({self._inner!r})"

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _track_parameters(self) -> None:
        """Keep one master for each low-precision parameter, following added groups and changes of dtype."""
        masters = {}
        for param in self._parameters():
            if param.dtype in LOW_PRECISION:
                master = self._masters.get(param)
                if master is None or master.shape != param.shape or master.device != param.device:
                    master = widen(param)
                    self._widen_state(param)
                masters[param] = master
        # In place, because Lightning runs these methods on a proxy that forwards reads but not assignments.
        self._masters.clear()
        self._masters.update(masters)
        self._track_gradients()

    def _track_gradients(self) -> None:
        self._nodes[:] = map(accumulate_in_float32, self._parameters())

    def _widen_state(self, param: Tensor) -> None:
        if param in self.state:
            self.state[param] = tree_map_only(Tensor, widen, self.state[param])

    def _substitute(self, replacements: dict[Tensor, Tensor]) -> None:
        """Replace tensors in the groups and in the state's keys. It works in place, since LBFGS keeps its list."""
        for group in self.param_groups:
            group["params"][:] = [replacements.get(param, param) for param in group["params"]]
        state = {replacements.get(key, key): value for key, value in self.state.items()}
        self.state.clear()
        self.state.update(state)

    def _show_parameters(self) -> None:
        self._substitute({master: param for param, master in self._masters.items()})

    @torch.no_grad()
    def _read_model(self) -> None:
        """Bring the model's weights and gradients to the masters, and put the masters in the groups."""
        for param, master in self._masters.items():
            follow(master, param)
            master.requires_grad_(param.requires_grad)
            master.grad = take_gradient(param)
        self._substitute(self._masters)

    @torch.no_grad()
    def _write_model(self) -> None:
        """Put the parameters back in the groups, and round the masters into them."""
        self._show_parameters()
        for param, master in self._masters.items():
            rounded = master.to(param.dtype)
            if not same(rounded, dense(param)):  # A needless write would invalidate graphs that saved `param`.
                param.copy_(rounded.to_mkldnn() if param.is_mkldnn else rounded)
            if master.grad is None:  # Two-pass optimizers clear the gradients inside their step.
                param.grad = None
            master.grad = None

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Run the wrapped optimizer's update on the masters. A closure sees the model at the masters' values."""

        def evaluate() -> Any:
            assert closure is not None
            self._write_model()
            try:
                return closure()
            finally:
                self._read_model()

        # torch runs the step hooks around this method, so skip the layer that would run them again on the masters.
        update: Any = type(self._inner).step
        if getattr(update, "hooked", False):
            update = update.__wrapped__
        vars(self._inner)["_opt_called"] = True  # For a scheduler that was attached before wrapping.

        self._track_parameters()
        self._read_model()
        try:
            return update(self._inner, **kwargs) if closure is None else update(self._inner, evaluate, **kwargs)
        finally:
            self._write_model()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)
        self._track_parameters()

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state dict, with the masters and a format version under one more key."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        self._track_parameters()
        # The masters are not checked against the model here: its weights may be yet to load, as when accelerate
        # passes the state through state_dict and load_state_dict. The next step checks them.
        weights = {i: self._masters[p].detach() for i, p in enumerate(self._parameters()) if p in self._masters}
        state_dict = {**self._inner.state_dict(), _KEY: {"version": _FORMAT_VERSION, "weights": weights}}
        if _checkpoint_function():
            state_dict["state"] = _state_with_masters(state_dict["state"], weights)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state dict or a plain optimizer's. The model's weights are never written."""
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(pre_hook(self, state_dict) or state_dict)
        for key in ("state", "param_groups"):
            if key not in state_dict:
                raise ValueError(f"master_weights: state_dict has no {key!r}; expected an optimizer's state dict")
        entry_from_state = _take_masters_from_state(state_dict)
        entry = state_dict.pop(_KEY, entry_from_state)
        saved = _saved_masters(entry, self._parameters())
        self._track_parameters()

        self._substitute(self._masters)  # torch casts loaded state to the dtype of the tensors in the groups.
        before = self.state, self.param_groups
        try:
            self._inner.load_state_dict(state_dict)
        except BaseException:
            self.state, self.param_groups = before  # torch installs the new ones before they are checked.
            raise
        finally:
            self._show_parameters()
        for param, master in self._masters.items():
            master.detach().copy_(dense(saved.get(param, param)))
            self._widen_state(param)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


def _state_with_masters(state: dict[Any, Any], masters: dict[Any, Tensor]) -> dict[Any, Any]:
    """Return a copy of an optimizer's state in which each master stands in its parameter's entry."""
    return {**state, **{key: {**state.get(key, {}), _STATE_KEY: master} for key, master in masters.items()}}


def _take_masters_from_state(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Undo `_state_with_masters`, and return the masters in the form in which `state_dict` stores them."""
    masters, state = {}, {}
    for key, entry in state_dict["state"].items():
        if not isinstance(entry, dict) or _STATE_KEY not in entry:
            state[key] = entry
            continue
        masters[key] = entry[_STATE_KEY]
        rest = {name: value for name, value in entry.items() if name != _STATE_KEY}
        if rest:  # Otherwise the entry was made only to hold the master.
            state[key] = rest
    state_dict["state"] = state
    keys = [key for group in state_dict["param_groups"] for key in group["params"]] if masters else []
    weights = {index: masters[key] for index, key in enumerate(keys) if key in masters}
    return {"version": _FORMAT_VERSION, "weights": weights}


def _saved_masters(entry: Any, params: list[Tensor]) -> dict[Tensor, Tensor]:
    """Check the stored masters against the parameters, and pair them up."""
    version = entry.get("version") if isinstance(entry, dict) else None
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"master_weights: state_dict has format version {version!r}, but this release reads version "
            f"{_FORMAT_VERSION}; if a later release saved it, upgrade torch_mkldnn_ext"
        )
    weights = entry.get("weights")
    if not isinstance(weights, dict):
        raise TypeError(f"master_weights: state_dict[{_KEY!r}]['weights'] is {type(weights).__name__}, not a dict")
    for index, weight in weights.items():
        if not isinstance(index, int) or not 0 <= index < len(params):
            raise ValueError(
                f"master_weights: state_dict has a master for parameter {index!r}, "
                f"but the optimizer has {len(params)} parameters"
            )
        found = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
        if found != tuple(params[index].shape):
            raise ValueError(
                f"master_weights: the master for parameter {index} in state_dict must be a tensor of shape "
                f"{tuple(params[index].shape)}, got {found}"
            )
    return {params[index]: weight for index, weight in weights.items()}


# Each wrapper, by the id of its wrapped optimizer. That id stays valid, since the wrapper keeps the optimizer alive.
_wrappers: WeakValueDictionary[int, _MasterWeights] = WeakValueDictionary()


def master_weights(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer that updates bfloat16 and float16 parameters through float32 copies.

    An update smaller than half the gap between two bfloat16 values is lost when it is applied to the weight itself.
    The returned optimizer runs ``optimizer``'s own code on float32 masters, with float32 state, and rounds the result
    into the model. Parameters of other dtypes are updated directly.

    Use the result in place of ``optimizer``, whose groups, state, step hooks and schedulers carry over. Gradients add
    up in float32, and each parameter's ``.grad`` holds the rounded sum, to be clipped, assigned and cleared as usual.
    The model has the last word: a weight that is loaded or edited replaces its master at the next step. Wrapping again
    returns the same object.

    Example::

        optimizer = master_weights(torch.optim.AdamW(model.parameters(), fused=True))
    """
    if not isinstance(optimizer, Optimizer):
        got = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else type(optimizer).__name__
        raise TypeError(f"master_weights: optimizer must be a torch.optim.Optimizer instance, got {got}")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("master_weights: optimizer has differentiable=True, but autograd cannot follow the masters")
    if isinstance(optimizer, _MasterWeights):
        return optimizer
    lists = {id(group["params"]) for group in optimizer.param_groups}
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and any(id(group["params"]) not in lists for group in inner.param_groups):
            raise TypeError(
                f"master_weights: {type(optimizer).__name__} steps another optimizer on parameter groups of its own, "
                "which would never see the masters. Wrap that one instead; for ZeroRedundancyOptimizer, pass "
                "optimizer_class=lambda params, **options: master_weights(torch.optim.AdamW(params, **options))"
            )
    return _wrappers.get(id(optimizer)) or _MasterWeights(optimizer)
