// The Python module `_C`. Its `call` runs an op without Paddle's custom-op dispatch, which costs
// more host time than a small kernel takes to run.
#include <Python.h>

#include "binding/paddle.h"
#include "binding/register.h"
#include "common/cpu.h"
#include "common/device.h"

// From paddle/utils/pybind.h, which would bring in all of pybind11.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t position);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_uninitialized);
}  // namespace paddle::pybind

#define PF_QUOTE_TOKENS(tokens) #tokens
#define PF_QUOTE(macro) PF_QUOTE_TOKENS(macro)

namespace pf {
namespace {

// The package searches the file for this text, because loading a mismatched library can crash.
constexpr char kBuildStamp[] = "paddle_fused was built for Paddle " PF_QUOTE(PF_PADDLE_BUILD);

struct PythonErrorIsSet {};

bool wants_gradient(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  PyObject* stops = PyObject_GetAttr(tensor, name);
  if (!stops) throw PythonErrorIsSet{};
  Py_DECREF(stops);
  return stops == Py_False;
}

// Before Python 3.10, PyLong_AsLongLong alone would truncate a float.
int64_t to_integer(PyObject* object) {
  PyObject* index = PyNumber_Index(object);
  const int64_t value = index ? PyLong_AsLongLong(index) : -1;
  Py_XDECREF(index);
  return value;
}

// Paddle's names for attribute types end in distinct ways.
Attribute to_attribute(PyObject* object, std::string_view declaration) {
  const std::string_view ending = declaration.substr(declaration.size() - 2);
  if (ending == "_t") return to_integer(object);
  if (ending == "ol") return PyObject_IsTrue(object) > 0;
  if (ending == "at") return static_cast<float>(PyFloat_AsDouble(object));
  if (ending == "ng") {
    const char* text = PyUnicode_AsUTF8(object);
    return std::string(text ? text : "");
  }
  std::vector<int64_t> values;
  for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyList_Size(object); ++i) {
    values.push_back(to_integer(PyList_GetItem(object, i)));
  }
  return values;
}

[[noreturn]] void refuse_attribute(const Op& op, const std::string& declaration, PyObject* object) {
  const bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
  PyErr_Clear();
  const std::string name =
      declaration.substr(0, min(declaration.find(':'), declaration.find("_scalar")));
  PyErr_Format(too_large ? PyExc_ValueError : PyExc_TypeError, "%s: %s cannot be %R", op.name,
               name.c_str(), object);
  throw PythonErrorIsSet{};
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

PyObject* run_directly(const RegisteredOp& entry, PyObject* arguments) {
  const Op& op = *entry.op;
  const size_t num_inputs = op.inputs.size();
  if (!PyTuple_Check(arguments) ||
      static_cast<size_t>(PyTuple_GET_SIZE(arguments)) != num_inputs + op.attributes.size()) {
    throw TypeError(std::string(op.name) + ": wrong number of arguments");
  }

  bool needs_paddle = op.updated_input;
  std::vector<paddle::Tensor> inputs(num_inputs);
  for (size_t i = 0; i < num_inputs; ++i) {
    PyObject* object = PyTuple_GET_ITEM(arguments, i);
    if (object == Py_None && op.inputs[i].find('@') != std::string::npos) continue;
    if (!paddle::pybind::PyCheckTensor(object)) {
      throw TypeError(std::string(op.name) + ": " + op.inputs[i].substr(0, op.inputs[i].find('@')) +
                      " must be a paddle.Tensor, got " + Py_TYPE(object)->tp_name);
    }
    inputs[i] = paddle::pybind::CastPyArg2Tensor(object, i);
    needs_paddle |= !inputs[i].is_dense_tensor() || !dense(inputs[i]).meta().is_contiguous() ||
                    (entry.has_gradient && wants_gradient(object));
  }

  std::vector<Attribute> attributes;
  attributes.reserve(op.attributes.size());
  for (const std::string& declaration : op.attributes) {
    PyObject* object = PyTuple_GET_ITEM(arguments, num_inputs + attributes.size());
    attributes.push_back(to_attribute(object, declaration));
    if (PyErr_Occurred()) refuse_attribute(op, declaration, object);
  }
  if (needs_paddle) Py_RETURN_NONE;

  const std::vector<paddle::Tensor> outputs =
      (WithoutGil(), Call::run(op, inputs, std::move(attributes)));
  PyObject* list = PyList_New(outputs.size());
  for (size_t i = 0; list && i < outputs.size(); ++i) {
    PyList_SET_ITEM(list, i, paddle::pybind::ToPyObject(outputs[i], false));
  }
  return list;
}

PyObject* call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  const char* name = count == 2 ? PyUnicode_AsUTF8(arguments[0]) : nullptr;
  const auto found = registered_ops().find(name ? name : "");
  if (found == registered_ops().end()) return PyErr_Format(PyExc_TypeError, "no such op");
  try {
    return run_directly(found->second, arguments[1]);
  } catch (const PythonErrorIsSet&) {
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const MemoryError& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s: %s", found->second.op->name, error.what());
  }
  return nullptr;
}

PyObject* to_list(const std::vector<std::string>& names) {
  PyObject* list = PyList_New(names.size());
  for (size_t i = 0; list && i < names.size(); ++i)
    PyList_SET_ITEM(list, i, PyUnicode_FromString(names[i].c_str()));
  return list;
}

// {op: (its name in messages, inputs, attributes, outputs, whether it updates its first input)}
PyObject* describe_ops() {
  PyObject* table = PyDict_New();
  for (const auto& [name, entry] : registered_ops()) {
    const Op& op = *entry.op;
    PyObject* row = Py_BuildValue("sNNNi", op.name, to_list(op.inputs), to_list(op.attributes),
                                  to_list(op.outputs), op.updated_input != nullptr);
    PyDict_SetItemString(table, name.c_str(), row);
    Py_DECREF(row);
  }
  return table;
}

PyMethodDef methods[] = {
    {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL,
     "call(op, arguments) -> outputs, or None if the call needs autograd, a copy or an update in "
     "place"},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", kBuildStamp, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace pf

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&pf::definition);
  if (!module) return nullptr;
#ifdef PF_WITH_KERNELS
  PyModule_AddStringConstant(module, "kernels", pf::device::name());
#else
  PyModule_AddStringConstant(module, "kernels", "");
#endif
  PyModule_AddStringConstant(module, "cpu_kernels", pf::cpu::has_avx2() ? "avx2" : "portable");
  PyModule_AddObject(module, "ops", pf::describe_ops());
  return module;
}
