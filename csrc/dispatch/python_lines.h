// Copies the operator table from Python's objects into C++ structs.
#pragma once

#include <Python.h>

namespace mkldnn_ext {

// `lines` is a dict from operators' names to the Line objects of _routing/operator_table.py. Throws if a field is
// missing or has another type, or if it names a route, a capture or a substitute that is not registered.
void define_operators(PyObject* lines);

}  // namespace mkldnn_ext
