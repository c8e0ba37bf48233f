#include "dispatch/python_lines.h"

#include "dispatch/operator_table.h"

namespace mkldnn_ext {
namespace {

// Each overload of `from_python` converts one type of field.

void from_python(PyObject* value, bool& field) {
  TORCH_CHECK(PyBool_Check(value), "it must be a bool");
  field = value == Py_True;
}

// An IntEnum is an int too.
template <class T>
  requires std::is_same_v<T, int> || std::is_enum_v<T>
void from_python(PyObject* value, T& field) {
  TORCH_CHECK(PyLong_Check(value), "it must be an int or an IntEnum");
  field = static_cast<T>(PyLong_AsLong(value));
}

void from_python(PyObject* value, std::string& field) {
  const char* const text = PyUnicode_AsUTF8AndSize(value, nullptr);
  TORCH_CHECK(text, "it must be a str");
  field = text;
}

std::string string_from_python(PyObject* value) {
  std::string text;
  from_python(value, text);
  return text;
}

void from_python(PyObject* value, MakeRoute& field) {
  const std::string name = string_from_python(value);
  TORCH_CHECK(routes().contains(name), "no route is registered as ", name);
  field = routes().at(name);
}

void from_python(PyObject* value, const Capture*& field) {
  const std::string name = string_from_python(value);
  if (name.empty()) return;
  TORCH_CHECK(captures().contains(name), "no capture is registered as ", name);
  field = &captures().at(name);
}

void from_python(PyObject* value, std::optional<c10::OperatorHandle>& field) {
  const std::string name = string_from_python(value);
  if (!name.empty()) field = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

template <class T>
void from_python(PyObject* value, std::vector<T>& field) {
  TORCH_CHECK(PyTuple_Check(value), "it must be a tuple");
  field.resize(PyTuple_Size(value));
  for (size_t i = 0; i < field.size(); i++) from_python(PyTuple_GetItem(value, i), field[i]);
}

void from_python(PyObject* value, CastRule& field);

template <class T>
void read_field(PyObject* object, const char* name, T& field) {
  const std::unique_ptr<PyObject, void (*)(PyObject*)> value(PyObject_GetAttrString(object, name), &Py_DecRef);
  TORCH_CHECK(value, "the field ", name, " is missing");
  try {
    from_python(value.get(), field);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, "the field ", name, " is wrong: ", error.msg());
  }
}

void from_python(PyObject* value, CastRule& field) {
  if (value == Py_None) return;
  read_field(value, "policy", field.policy);
  read_field(value, "keeps_dtype", field.keeps_dtype);
  read_field(value, "is_layer", field.is_layer);
  read_field(value, "needs_weight", field.needs_weight);
}

Line line_from_python(PyObject* value) {
  Line line;
  read_field(value, "routes", line.routes);
  read_field(value, "overloads", line.overloads);
  read_field(value, "rank", line.rank);
  read_field(value, "transposed", line.transposed);
  read_field(value, "needs_mkldnn_input", line.needs_mkldnn_input);
  read_field(value, "routes_inside", line.routes_inside);
  read_field(value, "capture", line.capture);
  read_field(value, "captured_overloads", line.captured_overloads);
  read_field(value, "reported", line.reported);
  read_field(value, "uninitialized", line.uninitialized);
  read_field(value, "promotes", line.promotes);
  read_field(value, "order", line.order);
  read_field(value, "reading", line.reading);
  read_field(value, "reduction", line.reduction);
  read_field(value, "assigns", line.assigns);
  read_field(value, "needs_contiguous", line.needs_contiguous);
  read_field(value, "densifies", line.densifies);
  read_field(value, "kind", line.kind);
  read_field(value, "substitute", line.substitute);
  read_field(value, "layout_follows", line.layout_follows);
  read_field(value, "returns_view", line.returns_view);
  read_field(value, "cast", line.cast);
  read_field(value, "updates", line.updates);
  read_field(value, "clones", line.clones);
  return line;
}

}  // namespace

void define_operators(PyObject* lines) {
  TORCH_CHECK(PyDict_Check(lines), "the operator table must be a dict");
  PyObject* key;
  PyObject* value;
  for (Py_ssize_t position = 0; PyDict_Next(lines, &position, &key, &value);) {
    const std::string name = string_from_python(key);
    try {
      define_operator(name, line_from_python(value));
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, "in the operator table's line for ", name, ", ", error.msg());
    }
  }
}

}  // namespace mkldnn_ext
