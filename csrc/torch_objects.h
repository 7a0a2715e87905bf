// Reads tensors through DLPack and makes them through Python, so that one build serves any torch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "dlpack.h"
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

inline std::optional<DType> dtype_of(const dlpack::Tensor& tensor) {
  // In DType's order.
  constexpr struct { uint8_t code, bits; } kTypes[] = {
      {dlpack::kBool, 8},    {dlpack::kInt, 32},   {dlpack::kInt, 64},  {dlpack::kFloat, 16},
      {dlpack::kBFloat, 16}, {dlpack::kFloat, 32}, {dlpack::kFloat, 64}};
  for (size_t i = 0; i < std::size(kTypes); ++i) {
    if (tensor.type_code == kTypes[i].code && tensor.bits == kTypes[i].bits) return DType(i);
  }
  return std::nullopt;
}

// Nothing unless it is a CPU tensor of up to three dimensions and a known dtype.
inline std::optional<TensorInfo> tensor_info(const dlpack::Tensor& tensor) {
  const auto dtype = dtype_of(tensor);
  if (tensor.device_type != dlpack::kCpu || !dtype || tensor.ndim > 3) return std::nullopt;
  TensorInfo info{nullptr, *dtype, tensor.ndim, {}, {}};
  bool is_empty = false;
  for (int i = 0; i < tensor.ndim; ++i) {
    info.size[i] = tensor.shape[i];
    info.stride[i] = tensor.strides[i];
    is_empty |= tensor.shape[i] == 0;
  }
  if (is_empty) return info;
  if (tensor.data == nullptr) return std::nullopt;
  info.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  return info;
}

// The Python objects that every call needs, looked up once.
class Torch {
 public:
  Torch() {
    const py::module_ torch = py::module_::import("torch");
    tensor_type_ = torch.attr("Tensor");
    empty_ = torch.attr("empty");
    get_num_threads_ = torch.attr("get_num_threads");
    cpu_ = torch.attr("device")("cpu");
    to_dlpack_ = py::module_::import("torch.utils.dlpack").attr("to_dlpack");
    const py::object api = py::getattr(tensor_type_, "__dlpack_c_exchange_api__", py::none());
    if (PyCapsule_IsValid(api.ptr(), "dlpack_exchange_api")) {
      const auto* table = api.cast<py::capsule>().get_pointer<dlpack::ExchangeApi>();
      if (table->major_version == 1) tensor_from_object_ = table->tensor_from_object;
    }
    int code = 0;  // in DType's order
    for (auto name : {"bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"}) {
      dtypes_[code++] = torch.attr(name);
    }
  }

  // Nothing unless it is a dense tensor that `tensor_info` takes, whose memory holds its values.
  // That of a lazily negated view, such as `z.conj().imag`, holds their negatives.
  std::optional<TensorInfo> inspect(py::handle tensor) const {
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
      return std::nullopt;
    }
    try {
      const auto info = describe(tensor);
      const bool has_sign = info && info->dtype != DType::kBool;
      if (has_sign && call(tensor, is_neg_).ptr() == Py_True) return std::nullopt;
      return info;
    } catch (py::error_already_set& error) {  // sparse and nested tensors have no plain memory
      if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_BufferError)) throw;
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

  // The C function takes a tenth of the time of Python's attributes. An older torch lacks it.
  std::optional<TensorInfo> describe(py::handle tensor) const {
    if (tensor_from_object_ == nullptr) {
      const py::capsule exported = to_dlpack_(tensor);
      return tensor_info(*exported.get_pointer<dlpack::Tensor>());
    }
    dlpack::Tensor view;
    if (tensor_from_object_(tensor.ptr(), &view) != 0) throw py::error_already_set();
    return tensor_info(view);
  }

  static py::object owned(PyObject* result) {
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static py::object name(const char* text) { return owned(PyUnicode_InternFromString(text)); }
  static py::object call(py::handle object, py::handle method) {
    return owned(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }

  py::object tensor_type_, empty_, get_num_threads_, to_dlpack_, cpu_, dtypes_[kDTypes];
  int (*tensor_from_object_)(void*, dlpack::Tensor*) = nullptr;
  py::object data_ptr_ = name("data_ptr"), is_neg_ = name("is_neg");
  py::tuple empty_keywords_ = py::make_tuple(name("dtype"), name("device"));
};

}  // namespace lown
