#include "binding/python_arguments.h"

#include "binding/paddle.h"
#include "binding/register.h"

namespace pf::python {
namespace {

std::string_view to_text(PyObject* object) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw ErrorIsSet{};
  return {text, static_cast<size_t>(size)};
}

Value to_integer(PyObject* integer) {
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(integer, &overflow);
  if (!overflow) return value;
  const double rounded = PyLong_AsDouble(integer);
  const bool is_finite = !PyErr_Occurred();
  PyErr_Clear();
  return HugeInteger{.rounded = is_finite ? rounded : overflow * HUGE_VAL,
                     .wrapped = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(integer))};
}

// NumPy's scalars, and whatever else behaves as a number.
Value to_number(PyObject* object) {
  if (const Object integer{PyNumber_Index(object)}) return to_integer(integer.get());
  PyErr_Clear();
  const double real = PyFloat_AsDouble(object);
  if (!PyErr_Occurred()) return real;
  PyErr_Clear();
  return Foreign{Py_TYPE(object)->tp_name};
}

Value to_dims(PyObject* list) {
  const Py_ssize_t rank = PyList_GET_SIZE(list);
  if (rank > Shape::kMaxRank) return Foreign{"list"};
  int64_t dims[Shape::kMaxRank];
  for (Py_ssize_t axis = 0; axis < rank; ++axis) {
    PyObject* item = PyList_GET_ITEM(list, axis);
    const Value size = paddle::pybind::PyCheckTensor(item) ? None{} : to_number(item);
    if (!std::holds_alternative<int64_t>(size)) return Foreign{"list"};
    dims[axis] = std::get<int64_t>(size);
  }
  return Shape(dims, dims + rank);
}

// A tensor is only noted here: to describe it may fail, and the error needs all the other names.
Value to_value(std::string_view name, PyObject* object, PyObject* graph_types) {
  if (object == Py_None) return None{};
  if (PyLong_Check(object)) return to_integer(object);
  if (PyUnicode_Check(object)) return to_text(object);
  if (paddle::pybind::PyCheckTensor(object))
    return Array{.source = &paddle::pybind::CastPyArg2Tensor(object, 0)};
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyList_Check(object)) return to_dims(object);
  if (PyObject_IsInstance(object, graph_types) > 0) return Array{.name = name, .present = true};
  return to_number(object);
}

}  // namespace

Arguments bind(const Op& op, PyObject* dict, PyObject* graph_types) {
  Arguments args(op.function, PyDict_GET_SIZE(dict));
  PyObject *key, *object;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &object);) {
    const std::string_view name = to_text(key);
    args.add(name, to_value(name, object, graph_types));
  }
  for (Argument& argument : args.all()) {
    auto* array = std::get_if<Array>(&argument.value);
    if (array && array->source) *array = to_array(args, argument.name, *array->source);
  }
  for (const std::string& name : op.inputs) {
    args.require<TypeError>(name == kOptionTensors || args[name], name,
                            " must be a paddle.Tensor, got None");
  }
  return args;
}

}  // namespace pf::python
