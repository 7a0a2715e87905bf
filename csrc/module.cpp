// The Python bindings. Tensors arrive as addresses and strides, so one build serves any torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "kv_arena.h"
#include "predict.h"
#include "select.h"

namespace py = pybind11;

namespace lown {
namespace {

// Below this many positions, handing over the interpreter lock costs more than the work.
constexpr int64_t kPositionsWorthUnlocking = 1 << 10;

// (address, dtype, (row stride, column stride)), as lown_kernels.extension.describe makes it.
using Described = std::tuple<uintptr_t, int, std::pair<int64_t, int64_t>>;

Matrix matrix(const Described& tensor) {
  const auto& [address, dtype, strides] = tensor;
  return {reinterpret_cast<const void*>(address), DType(dtype), strides.first, strides.second};
}

// A number, or a described [rows, 1] tensor.
template <typename T>
PerRow<T> per_row(py::handle option) {
  PerRow<T> result;
  if (py::isinstance<py::tuple>(option)) {
    const Matrix column = matrix(option.cast<Described>());
    result.data = column.data;
    result.dtype = column.dtype;
    result.stride = column.row_stride;
  } else {
    result.value = option.cast<T>();
  }
  return result;
}

void bind_predict(const Described& logits, int64_t outer_stride, int64_t outer, int64_t inner,
                  int64_t vocab, py::handle banned, int64_t banned_count, py::handle temperature,
                  py::handle seed, py::handle offset, uintptr_t tokens, uintptr_t log_confidence,
                  const std::string& instruction_set, int threads) {
  const PerRow<int64_t> banned_column = per_row<int64_t>(banned);
  std::vector<int64_t> banned_ids(banned_count);
  for (int64_t i = 0; i < banned_count; ++i) banned_ids[i] = banned_column[i];
  PredictArgs args{matrix(logits), outer_stride, outer, inner, vocab, std::move(banned_ids),
                   per_row<float>(temperature), per_row<int64_t>(seed),
                   offset.is_none() ? PerRow<int64_t>{} : per_row<int64_t>(offset),
                   offset.is_none(), reinterpret_cast<int64_t*>(tokens),
                   reinterpret_cast<float*>(log_confidence)};
  py::gil_scoped_release unlocked;
  predict(std::move(args), instruction_set, threads);
}

void bind_select(int64_t batch, int64_t length, const Described& text, const Described& anchor,
                 const Described& confidence, const Described& response,
                 const Described& candidates, const py::list& options, uintptr_t unmask,
                 uintptr_t needs_full, uintptr_t certified, uintptr_t order, int threads) {
  const auto option = [&](size_t index) { return per_row<int64_t>(py::object(options[index])); };
  const SelectArgs args{batch, length, matrix(text), matrix(anchor), matrix(confidence),
                        matrix(response), matrix(candidates),
                        option(0), option(1), option(2), option(3), option(4), option(5),
                        reinterpret_cast<bool*>(unmask), reinterpret_cast<bool*>(needs_full),
                        reinterpret_cast<int32_t*>(certified), reinterpret_cast<int64_t*>(order)};
  std::optional<py::gil_scoped_release> unlocked;
  if (batch * length >= kPositionsWorthUnlocking) unlocked.emplace();
  certify_and_select(args, threads);
}

}  // namespace
}  // namespace lown

PYBIND11_MODULE(_C, module) {
  using lown::KVArena;
  module.def("instruction_sets", &lown::instruction_sets);
  module.def("predict", &lown::bind_predict);
  module.def("certify_and_select", &lown::bind_select);
  py::class_<KVArena>(module, "KVArena")
      .def(py::init<int64_t>())
      .def("can_allocate", &KVArena::can_allocate)
      .def("allocate", &KVArena::allocate)
      .def("release", &KVArena::release)
      .def("free_tokens", &KVArena::free_tokens)
      .def("span", &KVArena::span)
      .def("mark_written", &KVArena::mark_written)
      .def("invalidate", &KVArena::invalidate)
      .def("age", &KVArena::age)
      .def("needs_refresh", &KVArena::needs_refresh);
}
