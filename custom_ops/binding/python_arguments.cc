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

// Clears the error by which a conversion said no. Any other, such as a signal handler's, goes on.
void clear_refusal() {
  for (PyObject* kind : {PyExc_TypeError, PyExc_ValueError, PyExc_OverflowError}) {
    if (PyErr_ExceptionMatches(kind)) return PyErr_Clear();
  }
  throw ErrorIsSet{};
}

Value to_integer(PyObject* integer) {
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(integer, &overflow);
  if (!overflow) return value;
  const double rounded = PyLong_AsDouble(integer);
  const bool is_finite = !PyErr_Occurred();
  if (!is_finite) clear_refusal();
  return HugeInteger{.rounded = is_finite ? rounded : overflow * HUGE_VAL,
                     .wrapped = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(integer))};
}

// NumPy's scalars, and whatever else behaves as a number.
Value to_number(PyObject* object) {
  if (const Object integer{PyNumber_Index(object)}) return to_integer(integer.get());
  clear_refusal();
  const double real = PyFloat_AsDouble(object);
  if (!PyErr_Occurred()) return real;
  clear_refusal();
  return Foreign{Py_TYPE(object)->tp_name};
}

Value to_list(PyObject* list) {
  IntegerList integers;
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(list); ++at) {
    PyObject* item = PyList_GET_ITEM(list, at);
    const Value number = PyLong_CheckExact(item) ? to_integer(item)
                         : PyBool_Check(item) || paddle::pybind::PyCheckTensor(item)
                             ? None{}
                             : to_number(item);
    if (std::holds_alternative<HugeInteger>(number))
      return Foreign{.type = "list", .odd_item = "int, over 64 bits"};
    if (!std::holds_alternative<int64_t>(number))
      return Foreign{.type = "list", .odd_item = Py_TYPE(item)->tp_name};
    integers.push_back(std::get<int64_t>(number));
  }
  return integers;
}

void call_method(void* method) {
  const WithGil held;
  own(PyObject_CallNoArgs(static_cast<PyObject*>(method)));
}

// A tensor is only noted here: to describe it may fail, and the error needs all the other names.
Value to_value(std::string_view name, PyObject* object, PyObject* graph_types) {
  if (object == Py_None) return None{};
  if (PyBool_Check(object)) return Flag{object == Py_True};
  if (PyLong_Check(object)) return to_integer(object);
  if (PyUnicode_Check(object)) return to_text(object);
  if (paddle::pybind::PyCheckTensor(object))
    return Array{.source = &paddle::pybind::CastPyArg2Tensor(object, 0)};
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyList_Check(object)) return to_list(object);
  if (PyMethod_Check(object)) return Foreign{"method", object, call_method};
  if (checked(PyObject_IsInstance(object, graph_types)))
    return Array{.name = name, .present = true};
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
    const auto* text = std::get_if<std::string_view>(&argument.value);
    args.require(!text || text->find('\0') == text->npos, argument.name, " cannot hold a NUL");
  }
  for (const std::string& name : op.inputs) {
    args.require<TypeError>(name == kOptionTensors || args[name], name,
                            " must be a paddle.Tensor, got None");
  }
  return args;
}

}  // namespace pf::python
