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

// Where a call's arguments go. They are the op's inputs and then its attributes, except that an
// input `x` and an attribute `x_scalar` share one argument, a tensor or a number, in the input's
// position. `inputs_and_attributes` in _paddle.py does the same for Paddle's dispatch.
struct Signature {
  struct InputSlot {
    std::string name;
    bool optional;
    bool takes_number = false;
  };

  struct AttributeSlot {
    std::string name;
    std::string_view declaration;
    size_t position;
    bool wraps;  // modulo 2^64
  };

  explicit Signature(const std::string& op_name)
      : op(*registered_ops().at(op_name)),
        has_gradient(registered_ops().count(op_name + "_grad")),
        num_arguments(op.inputs.size()) {
    for (const std::string& declaration : op.inputs) {
      const size_t mark = declaration.find('@');
      inputs.push_back({declaration.substr(0, mark), mark != std::string::npos});
    }
    for (const std::string& declaration : op.attributes) {
      std::string name = declaration.substr(0, declaration.find(':'));
      size_t position = 0;
      while (position < inputs.size() && inputs[position].name + "_scalar" != name) ++position;
      if (position < inputs.size()) {
        inputs[position].takes_number = true;
        name = inputs[position].name;
      } else {
        position = num_arguments++;
      }
      attributes.push_back({name, declaration, position, name == "seed" || name == "offset"});
    }
  }

  const Op& op;
  bool has_gradient;
  size_t num_arguments;
  std::vector<InputSlot> inputs;
  std::vector<AttributeSlot> attributes;
};

std::unordered_map<std::string_view, Signature> signatures;  // filled on import

bool wants_gradient(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  PyObject* stops = PyObject_GetAttr(tensor, name);
  if (!stops) throw PythonErrorIsSet{};
  Py_DECREF(stops);
  return stops == Py_False;
}

// Before Python 3.10, PyLong_AsLongLong alone would truncate a float.
int64_t to_integer(PyObject* object, bool wraps = false) {
  PyObject* index = PyNumber_Index(object);
  if (!index) return -1;
  const int64_t value = wraps ? PyLong_AsUnsignedLongLongMask(index) : PyLong_AsLongLong(index);
  Py_DECREF(index);
  return value;
}

// Paddle's names for attribute types end in distinct ways.
Attribute to_attribute(PyObject* object, const Signature::AttributeSlot& slot) {
  const std::string_view ending = slot.declaration.substr(slot.declaration.size() - 2);
  if (ending == "_t") return to_integer(object, slot.wraps);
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

[[noreturn]] void refuse_attribute(const Op& op, const std::string& name, PyObject* object) {
  const bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
  PyErr_Clear();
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

PyObject* run_directly(const Signature& signature, PyObject* arguments) {
  const Op& op = signature.op;
  if (!PyTuple_Check(arguments) ||
      static_cast<size_t>(PyTuple_GET_SIZE(arguments)) != signature.num_arguments) {
    throw TypeError(std::string(op.name) + ": wrong number of arguments");
  }

  bool needs_paddle = op.updated_input;
  std::vector<paddle::Tensor> inputs(op.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Signature::InputSlot& slot = signature.inputs[i];
    PyObject* object = PyTuple_GET_ITEM(arguments, i);
    if (object == Py_None && slot.optional) continue;
    if (!paddle::pybind::PyCheckTensor(object)) {
      if (slot.takes_number) continue;
      throw TypeError(std::string(op.name) + ": " + slot.name + " must be a paddle.Tensor, got " +
                      Py_TYPE(object)->tp_name);
    }
    inputs[i] = paddle::pybind::CastPyArg2Tensor(object, i);
    needs_paddle |= !inputs[i].is_dense_tensor() || !dense(inputs[i]).meta().is_contiguous() ||
                    (signature.has_gradient && wants_gradient(object));
  }

  // An attribute is checked even if a tensor overrides it, and 1 is valid for all of those.
  static PyObject* const one = PyLong_FromLong(1);
  std::vector<Attribute> attributes;
  attributes.reserve(op.attributes.size());
  for (const Signature::AttributeSlot& slot : signature.attributes) {
    const bool overridden = slot.position < inputs.size() && inputs[slot.position].defined();
    PyObject* object = overridden ? one : PyTuple_GET_ITEM(arguments, slot.position);
    attributes.push_back(to_attribute(object, slot));
    if (PyErr_Occurred()) refuse_attribute(op, slot.name, object);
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
  const auto found = signatures.find(name ? name : "");
  if (found == signatures.end()) return PyErr_Format(PyExc_TypeError, "no such op");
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
    PyErr_Format(PyExc_RuntimeError, "%s: %s", found->second.op.name, error.what());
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
    const Op& op = *entry;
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
  for (const auto& entry : pf::registered_ops()) pf::signatures.emplace(entry.first, entry.first);
#ifdef PF_WITH_KERNELS
  PyModule_AddStringConstant(module, "kernels", pf::device::name());
#else
  PyModule_AddStringConstant(module, "kernels", "");
#endif
  PyModule_AddStringConstant(module, "cpu_kernels", pf::cpu::has_avx2() ? "avx2" : "portable");
  PyModule_AddObject(module, "ops", pf::describe_ops());
  return module;
}
