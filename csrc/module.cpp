// The extension module, whose import registers every operator, and the private calls that the Python side makes.
// clang-format off
#include <Python.h>
// clang-format on
#include <ATen/SavedTensorHooks.h>
#include <torch/library.h>

#include "diagnostics/report.h"
#include "dispatch/operator_table.h"
#include "dispatch/vanishing.h"
#include "dispatch/whole_steps.h"
#include "lazy/scope.h"
#include "lazy/storage.h"
#include "mkldnn/bridge.h"
#include "mkldnn/forced_view.h"
#include "runtime/flags.h"
#include "runtime/pool.h"
#include "torch_versions.h"

namespace mkldnn_ext {
namespace {

// Sets the Python exception that torch would for this error. Its own translation is in a library that we do not link.
PyObject* raise_in_python(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error)) return PyErr_NoMemory();
  const auto* const own = dynamic_cast<const c10::Error*>(&error);
  const char* const message = own ? own->what_without_backtrace() : error.what();
  if (!dynamic_cast<const c10::OutOfMemoryError*>(&error)) return PyErr_Format(PyExc_RuntimeError, "%s", message);
  PyObject* const torch = PyImport_ImportModule("torch");
  PyObject* const type = torch ? PyObject_GetAttrString(torch, "OutOfMemoryError") : nullptr;
  if (type) PyErr_SetString(type, message);
  Py_XDECREF(type);
  Py_XDECREF(torch);
  return nullptr;
}

// call_routed(function, args, kwargs, stock_nodes, module number or None). Routing is turned on and off here and not in
// Python, where an interrupt could fall between the two.
PyObject* call_routed(PyObject*, PyObject* const* given, Py_ssize_t count) {
  if (count != 5 || !PyTuple_Check(given[1]) || !PyDict_Check(given[2]))
    return PyErr_Format(PyExc_TypeError, "call_routed takes a function, a tuple, a dict, a bool and a number");
  const Override named(running_module, PyLong_Check(given[4]) ? PyLong_AsLong(given[4]) : running_module);
  RouteState state = route_state;
  state.stock_nodes |= given[3] == Py_True;
  if (!in_model()) state.outer_saved_tensor_hooks = at::SavedTensorDefaultHooks::get_tls_state().stack.size();
  const Override scope(route_state, state);
  if (!in_model()) begin_forward();
  PyObject* result;
  {
    const c10::impl::IncludeDispatchKeyGuard routing(kRouteKey);
    result = PyObject_Call(given[0], given[1], given[2]);
  }
  if (in_model()) return result;
  try {
    pass_on_raw_writes();
    end_forward();
  } catch (const std::exception& error) {
    if (!result) return nullptr;  // the function's own error came first
    Py_DECREF(result);
    return raise_in_python(error);
  }
  return result;
}

PyObject* is_routing(PyObject*, PyObject*) { return PyBool_FromLong(in_model()); }

PyObject* set_bf16_weights(PyObject*, PyObject* value) {
  has_bf16_weights = value == Py_True;
  return Py_BuildValue("");
}

// remains_of(id(object)) gives the type and `__dict__` of an object, in the callback of a weak reference to it. Both
// are intact at that point, but Python has no way to name them.
PyObject* remains_of(PyObject*, PyObject* address) {
  auto* object = static_cast<PyObject*>(PyLong_AsVoidPtr(address));
  return object ? Py_BuildValue("ON", Py_TYPE(object), PyObject_GenericGetDict(object, nullptr)) : nullptr;
}

// Python caches what a type's attributes are.
PyObject* type_modified(PyObject*, PyObject* type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "type_modified takes a type");
  PyType_Modified(reinterpret_cast<PyTypeObject*>(type));
  return Py_BuildValue("");
}

Tensor borrow(const Tensor& input) {
  const NoRoutingGuard no_routing;
  Tensor dense = unwrap(input);
  if (is_guarded(dense)) watch(dense);
  return dense;
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  // None of these takes part in autograd or autocast.
  const auto define = [&](const char* name, auto function) {
    m.def(name, torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function));
  };
  define("is_lazy", is_lazy);
  define("borrow", borrow);
  define("give_back", return_written);
  define(
      "wrap", +[](const Tensor& t) {
        return is_ordinary(t) && t.is_floating_point() && has_mkldnn_dtype(t) && t.dim() > 0 ? wrap_output(t) : t;
      });
  define("tag", +[](const Tensor& t) { add_keys(t, c10::DispatchKeySet(kRouteKey)); });
  define(
      "untag", +[](const Tensor& t) {
        if (!is_guarded(t) && !t.is_mkldnn()) remove_keys(t, kOurKeys);
      });
  define("follow_whole_steps", follow_whole_steps);
  define("watch_updates", watch_updates);
  define("set_flags", +[](bool winograd, bool fusion, bool onednn) { flags = {winograd, fusion, onednn}; });
  define("make_flags_default", +[] { default_flags = flags; });
  define("empty_cache", pool::empty_cache);
  define("pool_usage", +[] { return std::tuple<int64_t, int64_t>(pool::usage().live, pool::usage().held); });
  define("tier", +[] { return std::string(kernels::table().name); });
  define(
      "set_prices", +[](std::string tier, c10::Dict<std::string, double> prices) {
        kernels::set_prices(tier, [&](const char* kind) { return prices.at(kind); });
      });
  define("has_native_bf16", kernels::has_native_bf16);
  define("define_operator", define_operator);
  define(
      "is_castable_foreign", +[](std::string name, std::string overload) {
        const auto op = c10::Dispatcher::singleton().findSchema({std::move(name), std::move(overload)});
        return op && is_castable_foreign(op->schema());
      });
}

}  // namespace
}  // namespace mkldnn_ext

PyMODINIT_FUNC C10_CONCATENATE(PyInit_, MKLDNN_EXT_MODULE)() {
  using namespace mkldnn_ext;
  static PyMethodDef methods[] = {
      {"call_routed", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_routed)), METH_FASTCALL, nullptr},
      {"is_routing", is_routing, METH_NOARGS, nullptr},
      {"set_bf16_weights", set_bf16_weights, METH_O, nullptr},
      {"remains_of", remains_of, METH_O, nullptr},
      {"type_modified", type_modified, METH_O, nullptr},
      {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT,
                            C10_STRINGIZE(MKLDNN_EXT_MODULE),
                            nullptr,
                            -1,
                            methods,
                            nullptr,
                            nullptr,
                            nullptr,
                            nullptr};
  return PyModule_Create(&module);
}
