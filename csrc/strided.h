// Views of torch's memory, made once its dtype, device and shape have been checked.
#pragma once

#include <cstdint>

namespace lown {

enum class DType { kBool, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

// Strides count elements.
struct Matrix {
  const void* data;
  DType dtype;
  int64_t row_stride;
  int64_t column_stride;
};

// An option with one value, or (when `data` is set) one for each row.
template <typename T>
struct PerRow {
  T value{};
  const void* data = nullptr;
  DType dtype = DType::kInt64;
  int64_t stride = 0;

  T operator[](int64_t row) const {
    if (data == nullptr) return value;
    switch (dtype) {
      case DType::kBool: return read<uint8_t>(row);
      case DType::kInt32: return read<int32_t>(row);
      case DType::kFloat32: return read<float>(row);
      case DType::kFloat64: return read<double>(row);
      default: return read<int64_t>(row);
    }
  }

 private:
  template <typename Stored>
  T read(int64_t row) const {
    return static_cast<T>(static_cast<const Stored*>(data)[row * stride]);
  }
};

// Calls body(begin, end) on even shares of [0, count).
template <typename Body>
void parallel_ranges(int64_t count, int threads, const Body& body) {
  if (threads <= 1 || count <= 1) return body(int64_t{0}, count);
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static)
#endif
  for (int share = 0; share < threads; ++share) {
    body(count * share / threads, count * (share + 1) / threads);
  }
}

}  // namespace lown
