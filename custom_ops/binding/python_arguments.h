// The one binder: turns a Python dict of named arguments into an op's `Arguments`.
#pragma once

#include <Python.h>

#include <memory>

#include "binding/call.h"

namespace pf::python {

struct ErrorIsSet {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

using Object = std::unique_ptr<PyObject, Release>;

// Takes over a new reference, or throws if the call that returned it failed.
inline Object own(PyObject* object) {
  if (!object) throw ErrorIsSet{};
  return Object(object);
}

// The same for a call that fails with -1.
inline int checked(int status) {
  if (status < 0) throw ErrorIsSet{};
  return status;
}

class WithGil {
 public:
  WithGil() : state_(PyGILState_Ensure()) {}
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// The result has views into the dict, and its order. An instance of `graph_types` stands for a
// tensor of a static graph, of which nothing is known.
Arguments bind(const Op& op, PyObject* dict, PyObject* graph_types);

}  // namespace pf::python

// From paddle/utils/pybind.h, which would bring in all of pybind11.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t position);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_uninitialized);
}  // namespace paddle::pybind
