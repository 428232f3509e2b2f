// The Python module `_C`. Its `call` runs an op without Paddle's custom-op dispatch, which costs
// more host time than a small kernel takes to run. Its `pack` prepares a call for that dispatch.
#include "binding/python_arguments.h"

#include <algorithm>

#include "binding/meta_info.h"
#include "binding/paddle.h"
#include "binding/register.h"
#include "common/cpu.h"
#include "common/device.h"

#define PF_QUOTE_TOKENS(tokens) #tokens
#define PF_QUOTE(macro) PF_QUOTE_TOKENS(macro)

namespace pf::python {
namespace {

// The package searches the file for this text, because loading a mismatched library can crash.
constexpr char kBuildStamp[] = "paddle_fused was built for Paddle " PF_QUOTE(PF_PADDLE_BUILD);

// What only Paddle's Python can tell or do. `connect` sets these on import.
PyObject *graph_types, *is_grad_enabled, *copy_view;

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

PyObject* item(PyObject* dict, std::string_view name) {
  return PyDict_GetItemString(dict, std::string(name).c_str());
}

// Only declared inputs can have a gradient.
bool needs_autograd(const Op& op, PyObject* dict) {
  static PyObject* const stop_gradient = PyUnicode_InternFromString("stop_gradient");
  if (!op.has_gradient && !op.updates_input) return false;
  PyObject *key, *object;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &object);) {
    if (!paddle::pybind::PyCheckTensor(object)) continue;
    if (own(PyObject_GetAttr(object, stop_gradient)).get() == Py_True) continue;
    const auto last = op.updates_input ? op.inputs.begin() + 1 : op.inputs.end();
    if (std::find(op.inputs.begin(), last, PyUnicode_AsUTF8(key)) != last)
      return own(PyObject_CallNoArgs(is_grad_enabled)).get() == Py_True;
  }
  return false;
}

std::vector<paddle::Tensor> run_without_gil(const Op& op, Arguments args, PyObject* dict) {
  const WithoutGil released;
  return Call::run(op, std::move(args), [dict](std::string_view name) -> paddle::Tensor {
    const WithGil held;
    const Object copy = own(PyObject_CallOneArg(copy_view, item(dict, name)));
    return paddle::pybind::CastPyArg2Tensor(copy.get(), 0);
  });
}

Object call(const Op& op, PyObject* dict) {
  Arguments args = bind(op, dict, graph_types);
  for (const Argument& argument : args.all()) {
    const auto* array = std::get_if<Array>(&argument.value);
    args.require<TypeError>(!array || array->source, argument.name, " belongs to a static graph");
  }
  if (needs_autograd(op, dict)) return own(Py_BuildValue(""));

  const std::vector<paddle::Tensor> outputs = run_without_gil(op, std::move(args), dict);
  Object list = own(PyList_New(0));
  if (op.updates_input) {
    // A gradient that saved this tensor must notice the change.
    PyObject* updated = item(dict, op.inputs[0]);
    paddle::pybind::CastPyArg2Tensor(updated, 0).bump_inplace_version();
    checked(PyList_Append(list.get(), updated));
  }
  for (const paddle::Tensor& output : outputs)
    checked(PyList_Append(list.get(), own(paddle::pybind::ToPyObject(output, false)).get()));
  return list;
}

Object pack(const Op& op, PyObject* dict) {
  const Arguments args = bind(op, dict, graph_types);
  if (op.infer) op.infer(args);  // so that a graph fails as it is built, where it can

  const Object inputs = own(PyList_New(0)), option_tensors = own(PyList_New(0));
  for (const std::string& name : op.inputs) {
    if (name != kOptionTensors) checked(PyList_Append(inputs.get(), item(dict, name)));
  }
  std::vector<const Argument*> options;
  for (const Argument& argument : args.all()) {
    if (std::count(op.inputs.begin(), op.inputs.end(), argument.name)) continue;
    options.push_back(&argument);
    if (std::holds_alternative<Array>(argument.value))
      checked(PyList_Append(option_tensors.get(), item(dict, argument.name)));
  }
  return own(Py_BuildValue("OOs", inputs.get(), option_tensors.get(),
                           write_options(args, options).c_str()));
}

// Makes a Python function of (op name, dict of arguments).
template <Object (*kFunction)(const Op&, PyObject*)>
PyObject* on_op(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  const char* name = count == 2 && PyDict_Check(arguments[1]) ? PyUnicode_AsUTF8(arguments[0]) : "";
  const Op* op = find_op(name ? name : "");
  if (!op)
    return PyErr_Format(PyExc_TypeError, "takes the name of an op and a dict of its arguments");
  try {
    return kFunction(*op, arguments[1]).release();
  } catch (const ErrorIsSet&) {
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const MemoryError& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s: %s", op->function.c_str(), error.what());
  }
  return nullptr;
}

PyObject* connect(PyObject*, PyObject* arguments) {
  if (!PyArg_ParseTuple(arguments, "OOO", &graph_types, &is_grad_enabled, &copy_view))
    return nullptr;
  Py_INCREF(arguments);
  Py_RETURN_NONE;
}

PyObject* declare(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8(name);
  const auto found = registered_ops().find(text ? text : "");
  if (found == registered_ops().end() || found->second->is_gradient)
    return PyErr_Format(PyExc_TypeError, "takes the registered name of an op");
  return PyUnicode_FromString(declare_for_autograd(*found->second).c_str());
}

// Paddle 2 hides `Holder()` from custom ops.
struct Storage : phi::DenseTensor {
  static long num_users(const DenseTensor& tensor) {
    return (tensor.*&Storage::holder_).use_count();
  }
};

PyObject* shares_memory(PyObject*, PyObject* tensor) {
  if (!paddle::pybind::PyCheckTensor(tensor))
    return PyErr_Format(PyExc_TypeError, "takes a tensor");
  const paddle::Tensor& given = paddle::pybind::CastPyArg2Tensor(tensor, 0);
  return PyBool_FromLong(given.is_dense_tensor() && Storage::num_users(dense(given)) > 1);
}

PyObject* to_list(const std::vector<std::string>& names) {
  PyObject* list = PyList_New(names.size());
  for (size_t i = 0; list && i < names.size(); ++i)
    PyList_SET_ITEM(list, i, PyUnicode_FromString(names[i].c_str()));
  return list;
}

// {registered name: the fields of `Op` in _library.py}
PyObject* describe_ops() {
  PyObject* table = PyDict_New();
  for (const auto& [name, op] : registered_ops()) {
    const Object fields(Py_BuildValue(
        "{sssNsNsNsNsNsN}", "function", op->function.c_str(), "inputs", to_list(op->inputs),
        "attributes", to_list(op->attributes), "outputs", to_list(op->outputs), "updates_input",
        PyBool_FromLong(op->updates_input), "has_gradient", PyBool_FromLong(op->has_gradient),
        "is_adapter", PyBool_FromLong(op->adapt != nullptr)));
    PyDict_SetItemString(table, op->name.c_str(), fields.get());
  }
  return table;
}

PyCFunction as_method(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

PyMethodDef methods[] = {
    {"call", as_method(on_op<call>), METH_FASTCALL,
     "call(op, arguments) -> outputs, or None if the call needs autograd"},
    {"pack", as_method(on_op<pack>), METH_FASTCALL,
     "pack(op, arguments) -> (inputs, option tensors, options as text)"},
    {"connect", connect, METH_VARARGS, "connect(graph_types, is_grad_enabled, copy_view)"},
    {"declare_for_autograd", declare, METH_O, "declare_for_autograd(op) -> its name in eager mode"},
    {"shares_memory", shares_memory, METH_O, "shares_memory(tensor) -> whether another does"},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", kBuildStamp, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace pf::python

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&pf::python::definition);
  if (!module) return nullptr;
  [[maybe_unused]] static const bool is_registered = (pf::register_for_graphs(), true);
#ifdef PF_WITH_KERNELS
  PyModule_AddStringConstant(module, "kernels", pf::device::name());
#else
  PyModule_AddStringConstant(module, "kernels", "");
#endif
  PyModule_AddStringConstant(module, "cpu_kernels", pf::cpu::has_avx2() ? "avx2" : "portable");
  PyModule_AddObject(module, "ops", pf::python::describe_ops());
  return module;
}
