// The extension module, whose import registers every operator, and the private calls that the Python side makes.
// clang-format off
#include <Python.h>
// clang-format on
#include <ATen/SavedTensorHooks.h>
#include <torch/library.h>

#include "diagnostics/report.h"
#include "dispatch/operator_table.h"
#include "dispatch/python_lines.h"
#include "dispatch/vanishing.h"
#include "dispatch/whole_steps.h"
#include "lazy/lifetime.h"
#include "lazy/scope.h"
#include "lazy/storage.h"
#include "mkldnn/bridge.h"
#include "mkldnn/forced_view.h"
#include "runtime/flags.h"
#include "runtime/pool.h"
#include "torch_versions.h"

namespace mkldnn_ext {
namespace {

// Sets the Python exception that torch would raise for this error, and returns null. torch's own translation is in a
// library that we do not link.
PyObject* raise_in_python(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error)) return PyErr_NoMemory();
  const auto* const torch_error = dynamic_cast<const c10::Error*>(&error);
  const char* const message = torch_error ? torch_error->what_without_backtrace() : error.what();
  if (!dynamic_cast<const c10::OutOfMemoryError*>(&error)) return PyErr_Format(PyExc_RuntimeError, "%s", message);
  PyObject* const torch = PyImport_ImportModule("torch");
  PyObject* const type = torch ? PyObject_GetAttrString(torch, "OutOfMemoryError") : nullptr;
  if (type) PyErr_SetString(type, message);
  Py_XDECREF(type);
  Py_XDECREF(torch);
  return nullptr;
}

// call_routed(function, args, kwargs, stock_nodes, module_number) calls the function with routing on. `module_number`
// names the module in reports, and may be None. Routing is turned on and off here, because in Python a
// KeyboardInterrupt could fall between the two.
PyObject* call_routed(PyObject*, PyObject* const* given, Py_ssize_t count) {
  enum { kFunction, kArgs, kKwargs, kStockNodes, kModuleNumber, kCount };
  if (count != kCount || !PyTuple_Check(given[kArgs]) || !PyDict_Check(given[kKwargs]))
    return PyErr_Format(PyExc_TypeError, "call_routed takes a function, a tuple, a dict, a bool and a number");
  const bool is_outermost = !in_model();
  const int64_t module_number =
      PyLong_Check(given[kModuleNumber]) ? PyLong_AsLong(given[kModuleNumber]) : running_module;
  const Override module_scope(running_module, module_number);
  RouteState state = route_state;
  state.stock_nodes |= given[kStockNodes] == Py_True;
  if (is_outermost) state.outer_saved_tensor_hooks = at::SavedTensorDefaultHooks::get_tls_state().stack.size();
  const Override state_scope(route_state, state);
  if (is_outermost) begin_forward();
  PyObject* result;
  {
    const c10::impl::IncludeDispatchKeyGuard routing(kRouteKey);
    result = PyObject_Call(given[kFunction], given[kArgs], given[kKwargs]);
  }
  if (in_model()) return result;
  try {
    flush_raw_writes();
    end_forward();
  } catch (const std::exception& error) {
    if (!result) return nullptr;  // the function's own error came first
    Py_DECREF(result);
    return raise_in_python(error);
  }
  return result;
}

// define_operators(lines) receives the operator table.
PyObject* define_operators_from_python(PyObject*, PyObject* lines) {
  try {
    define_operators(lines);
  } catch (const std::exception& error) {
    return raise_in_python(error);
  }
  return Py_BuildValue("");
}

PyObject* is_routing(PyObject*, PyObject*) { return PyBool_FromLong(in_model()); }

PyObject* set_bf16_weights(PyObject*, PyObject* value) {
  has_bf16_weights = value == Py_True;
  return Py_BuildValue("");
}

// type_and_dict_at(id(object)) returns the type and `__dict__` of a dying object. It is for the callback of a weak
// reference: both are still intact at that point, but Python has no way to reach them.
PyObject* type_and_dict_at(PyObject*, PyObject* address) {
  auto* object = static_cast<PyObject*>(PyLong_AsVoidPtr(address));
  return object ? Py_BuildValue("ON", Py_TYPE(object), PyObject_GenericGetDict(object, nullptr)) : nullptr;
}

// type_modified(type) clears Python's cache of the type's attributes, after its dict has been changed directly.
PyObject* type_modified(PyObject*, PyObject* type) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "type_modified takes a type");
  PyType_Modified(reinterpret_cast<PyTypeObject*>(type));
  return Py_BuildValue("");
}

// The next two are for a converted model that is called with MKLDNN tensors; see _routing/call.py.

Tensor unwrap_model_input(const Tensor& input) {
  const NoRoutingGuard no_routing;
  Tensor dense = unwrap(input);
  if (is_guarded(dense)) track_until_pass_ends(dense);
  return dense;
}

Tensor wrap_model_output(const Tensor& output) {
  const bool is_activation = is_ordinary(output) && output.is_floating_point() && output.dim() > 0;
  return is_activation && has_mkldnn_dtype(output) ? wrap_output(output) : output;
}

// Sends the operators on a tensor through the fallback.
void tag(const Tensor& tensor) { add_keys(tensor, c10::DispatchKeySet(kRouteKey)); }

// Undoes that, unless the tensor cannot do without the fallback.
void untag(const Tensor& tensor) {
  if (!is_guarded(tensor) && !tensor.is_mkldnn()) remove_keys(tensor, kOurKeys);
}

TORCH_LIBRARY_FRAGMENT(_mkldnn_ext, m) {
  // None of these takes part in autograd or autocast.
  const auto define = [&](const char* name, auto function) {
    m.def(name, torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function));
  };
  define("is_lazy", is_lazy);
  define("unwrap_input", unwrap_model_input);
  define("publish_write", publish_write);
  define("wrap_output", wrap_model_output);
  define("tag", tag);
  define("untag", untag);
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
      {"define_operators", define_operators_from_python, METH_O, nullptr},
      {"is_routing", is_routing, METH_NOARGS, nullptr},
      {"set_bf16_weights", set_bf16_weights, METH_O, nullptr},
      {"type_and_dict_at", type_and_dict_at, METH_O, nullptr},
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
