// The parts of DLPack's C ABI (https://dmlc.github.io/dlpack) that describe a tensor's memory.
#pragma once

#include <cstdint>

namespace lown::dlpack {

constexpr int32_t kCpu = 1;
enum TypeCode : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6 };

// DLTensor, with which a capsule named "dltensor" starts.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// The start of DLPackExchangeAPI, in major version 1.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const void* unused[4];
  // Returns -1 with a Python error set, or else 0.
  int (*tensor_from_object)(void* python_object, Tensor* out);
};

}  // namespace lown::dlpack
