// Reads tensors through their Python attributes, so that one build serves any torch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "strided.h"

namespace lown {

namespace py = pybind11;

struct TensorInfo {
  void* data;
  DType dtype;
  int dimensions;
  int64_t size[3], stride[3];

  // The last two dimensions.
  Matrix matrix() const { return {data, dtype, stride[dimensions - 2], stride[dimensions - 1]}; }
};

// The Python objects that every call needs, looked up once.
class Torch {
 public:
  Torch() {
    const py::module_ torch = py::module_::import("torch");
    tensor_type_ = torch.attr("Tensor");
    empty_ = torch.attr("empty");
    get_num_threads_ = torch.attr("get_num_threads");
    cpu_ = torch.attr("device")("cpu");
    int code = 0;  // in DType's order
    for (auto name : {"bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"}) {
      dtypes_[code++] = torch.attr(name);
    }
  }

  // Nothing unless it is a dense CPU tensor of up to three dimensions and a known dtype.
  std::optional<TensorInfo> inspect(py::handle tensor) const {
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
      return std::nullopt;
    }
    try {
      if (tensor.attr(is_cpu_).ptr() != Py_True) return std::nullopt;
      const py::object dtype = tensor.attr(dtype_);
      const py::tuple sizes = tensor.attr(shape_), strides = call(tensor, stride_);
      int code = 0;
      while (code < kDTypes && !dtypes_[code].is(dtype)) ++code;
      if (code == kDTypes || sizes.size() > 3) return std::nullopt;
      TensorInfo info{address(tensor), DType(code), int(sizes.size()), {}, {}};
      bool is_empty = false;
      for (int i = 0; i < info.dimensions; ++i) {
        info.size[i] = sizes[i].cast<int64_t>();
        info.stride[i] = strides[i].cast<int64_t>();
        is_empty |= info.size[i] == 0;
      }
      if (info.data == nullptr && !is_empty) return std::nullopt;
      return info;
    } catch (py::error_already_set& error) {  // sparse and nested tensors have no plain memory
      if (!error.matches(PyExc_RuntimeError)) throw;
      return std::nullopt;
    }
  }

  // A new CPU tensor of [rows] or, with `columns`, of [rows, columns].
  py::object empty(DType dtype, int64_t rows, std::optional<int64_t> columns = {}) const {
    const py::int_ first(rows), second(columns.value_or(0));
    PyObject* arguments[] = {first.ptr(), second.ptr(), dtypes_[int(dtype)].ptr(), cpu_.ptr()};
    if (!columns) arguments[1] = first.ptr();
    return owned(PyObject_Vectorcall(empty_.ptr(), arguments + !columns, columns ? 2 : 1,
                                     empty_keywords_.ptr()));
  }

  void* address(py::handle tensor) const {
    return reinterpret_cast<void*>(call(tensor, data_ptr_).cast<uintptr_t>());
  }

  // Asked at every call: OpenMP's own setting does not follow torch's in every thread.
  int threads() const { return get_num_threads_().cast<int>(); }

 private:
  static constexpr int kDTypes = 7;

  static py::object owned(PyObject* result) {
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static py::object name(const char* text) { return owned(PyUnicode_InternFromString(text)); }
  static py::object call(py::handle object, py::handle method) {
    return owned(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }

  py::object tensor_type_, empty_, get_num_threads_, cpu_, dtypes_[kDTypes];
  py::object is_cpu_ = name("is_cpu"), dtype_ = name("dtype"), shape_ = name("shape"),
             stride_ = name("stride"), data_ptr_ = name("data_ptr");
  py::tuple empty_keywords_ = py::make_tuple(name("dtype"), name("device"));
};

}  // namespace lown
