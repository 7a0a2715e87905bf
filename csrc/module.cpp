// The Python bindings.
#include <pybind11/stl.h>

#include <limits>

#include "constrained_binding.h"
#include "kv_arena.h"
#include "predict.h"
#include "quantize.h"
#include "select.h"
#include "torch_objects.h"

namespace lown {
namespace {

// Below this many positions, handing over the interpreter lock costs more than the work.
constexpr int64_t kPositionsWorthUnlocking = 1 << 10;
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

// Never freed: its Python objects must not be released after the interpreter has ended.
const Torch* torch_objects;

bool is_integer(DType dtype) { return dtype == DType::kInt64 || dtype == DType::kInt32; }
bool is_flag(DType dtype) { return dtype == DType::kBool; }
bool is_float(DType dtype) { return !is_integer(dtype) && !is_flag(dtype); }

template <typename T>
PerRow<T> column(const TensorInfo& tensor) {
  return {T{}, tensor.data, tensor.dtype, tensor.stride[0]};
}

// For what was read from a tensor that Python has checked.
template <typename T>
T required(const std::optional<T>& read) {
  if (read) return *read;
  throw std::invalid_argument("the C++ backend takes only tensors that have memory on the CPU");
}

TensorInfo inspect(py::handle tensor) { return required(torch_objects->inspect(tensor)); }

// For an option that Python has checked: None, a number or a tensor.
template <typename T>
PerRow<T> per_row(py::handle option) {
  if (option.is_none()) return {};
  const bool is_number = PyLong_Check(option.ptr()) || PyFloat_Check(option.ptr());
  return is_number ? PerRow<T>{option.cast<T>()} : column<T>(inspect(option));
}

// Takes None, a parsed factor and threshold, or a float32 [batch, 2] tensor of them.
// Returns nothing for any other tensor.
std::optional<ConfidenceRule> confidence_rule(py::handle rule, int64_t batch) {
  if (rule.is_none()) return ConfidenceRule{};
  if (PyTuple_Check(rule.ptr())) {
    const auto [factor, threshold] = rule.cast<std::pair<float, float>>();
    return ConfidenceRule{{factor}, {threshold}};
  }
  const auto pairs = torch_objects->inspect(rule);
  if (!pairs || pairs->dtype != DType::kFloat32 || pairs->dimensions != 2) return std::nullopt;
  if (pairs->size[0] != batch || pairs->size[1] != 2) return std::nullopt;
  ConfidenceRule by_row{column<float>(*pairs), column<float>(*pairs)};
  if (batch > 0) by_row.threshold.data = static_cast<const float*>(pairs->data) + pairs->stride[1];
  return by_row;
}

void run_selection(void (*select)(const SelectArgs&, int), const SelectArgs& args) {
  if (args.batch * args.length < kPositionsWorthUnlocking) return select(args, 1);
  const int threads = torch_objects->threads();
  py::gil_scoped_release unlocked;
  select(args, threads);
}

// Python has checked these arguments, and made the logits three-dimensional.
void bind_predict(py::handle logits, py::handle banned, py::handle temperature, py::handle seed,
                  py::handle offset, py::handle tokens, py::handle confidence, int score,
                  py::handle top_k, py::handle top_p, bool tempered, py::handle argmax,
                  const std::string& instruction_set) {
  const Torch& torch = *torch_objects;
  std::vector<int64_t> banned_ids(banned.is_none() ? 0 : py::len(banned));
  const auto banned_column = per_row<int64_t>(banned);
  for (size_t i = 0; i < banned_ids.size(); ++i) banned_ids[i] = banned_column[i];

  const TensorInfo cube = inspect(logits);
  PredictArgs args{
      cube.matrix(), cube.stride[0], cube.size[0], cube.size[1], cube.size[2],
      std::move(banned_ids), per_row<float>(temperature), per_row<int64_t>(seed),
      per_row<int64_t>(offset), offset.is_none(), static_cast<int64_t*>(torch.address(tokens)),
      confidence.is_none() ? nullptr : static_cast<float*>(torch.address(confidence)), Score(score),
      per_row<int64_t>(top_k), top_p.is_none() ? PerRow<float>{1} : per_row<float>(top_p), tempered,
      argmax.is_none() ? nullptr : static_cast<int64_t*>(torch.address(argmax))};
  const int threads = torch.threads();
  py::gil_scoped_release unlocked;
  predict(std::move(args), instruction_set, threads);
}

// Python's checks would take several times as long as this op. So it is tried first, and returns
// None for anything but plainly valid arguments, which Python then converts or explains.
py::object bind_select(const py::tuple& tensors, const py::tuple& options, py::handle accept,
                       py::handle parallel, int scale, bool return_order, int64_t max_length) {
  const Torch& torch = *torch_objects;
  SelectArgs args{};
  const std::pair<Matrix*, bool (*)(DType)> matrices[] = {
      {&args.text, is_integer},     {&args.anchor, is_integer}, {&args.confidence, is_float},
      {&args.response, is_integer}, {&args.candidates, is_flag}};
  for (size_t i = 0; i < std::size(matrices); ++i) {
    const auto tensor = torch.inspect(py::object(tensors[i]));
    if (!tensor || tensor->dimensions != 2 || !matrices[i].second(tensor->dtype)) return py::none();
    if (i == 0) args.batch = tensor->size[0], args.length = tensor->size[1];
    if (tensor->size[0] != args.batch || tensor->size[1] != args.length) return py::none();
    *matrices[i].first = tensor->matrix();
  }
  if (args.length > max_length) return py::none();

  const struct { PerRow<int64_t>* into; bool (*accepts)(DType); int64_t lowest, highest; } rules[] = {
      {&args.k, is_integer, 1, kLargest},        {&args.fresh, is_flag, 0, 1},
      {&args.whole_prefix, is_flag, 0, 1},       {&args.disagreement_first, is_flag, 0, 1},
      {&args.also_top, is_integer, 0, kLargest}, {&args.repeatable_token, is_integer, -1, kLargest},
      {&args.take_last, is_flag, 0, 1}};
  for (size_t i = 0; i < std::size(rules); ++i) {
    const py::object option = options[i];
    if (PyLong_Check(option.ptr())) {
      int overflow;
      const int64_t value = PyLong_AsLongLongAndOverflow(option.ptr(), &overflow);
      if (overflow || value < rules[i].lowest || value > rules[i].highest) return py::none();
      rules[i].into->value = value;
    } else if (const auto tensor = torch.inspect(option);
               tensor && tensor->dimensions == 1 && tensor->size[0] == args.batch &&
               rules[i].accepts(tensor->dtype)) {
      *rules[i].into = column<int64_t>(*tensor);
    } else {
      return py::none();
    }
  }
  const auto accept_rule = confidence_rule(accept, args.batch);
  const auto parallel_rule = confidence_rule(parallel, args.batch);
  if (!accept_rule || !parallel_rule) return py::none();
  args.accept = *accept_rule;
  args.parallel = *parallel_rule;
  args.scale = Scale(scale);

  const py::object unmask = torch.empty(DType::kBool, args.batch, args.length);
  const py::object needs_full = torch.empty(DType::kBool, args.batch);
  const py::object certified = torch.empty(DType::kInt32, args.batch);
  const py::object order =
      return_order ? torch.empty(DType::kInt64, args.batch, args.length) : py::none();
  args.unmask = static_cast<bool*>(torch.address(unmask));
  args.needs_full = static_cast<bool*>(torch.address(needs_full));
  args.certified = static_cast<int32_t*>(torch.address(certified));
  args.order = return_order ? static_cast<int64_t*>(torch.address(order)) : nullptr;
  run_selection(certify_and_select, args);
  return py::make_tuple(unmask, needs_full, certified, order);
}

// Python has checked these arguments.
void bind_select_top(py::handle confidence, py::handle candidates, py::handle k, py::handle unmask,
                     py::handle rule, int scale, py::handle entropy_bound) {
  const TensorInfo scores = inspect(confidence);
  SelectArgs args{};
  args.batch = scores.size[0];
  args.length = scores.size[1];
  args.confidence = scores.matrix();
  args.candidates = inspect(candidates).matrix();
  args.k = per_row<int64_t>(k);
  args.parallel = required(confidence_rule(rule, args.batch));
  args.entropy_bound = per_row<float>(entropy_bound);
  args.scale = Scale(scale);
  args.unmask = static_cast<bool*>(torch_objects->address(unmask));
  run_selection(select_top, args);
}

// Python has checked these arguments, and made the rows two-dimensional.
void bind_quantize_rows(py::handle rows, py::handle values, py::handle scales) {
  const Torch& torch = *torch_objects;
  const TensorInfo input = inspect(rows);
  const QuantizeArgs args{input.matrix(), input.size[0], input.size[1],
                          static_cast<int8_t*>(torch.address(values)),
                          static_cast<float*>(torch.address(scales))};
  const int threads = torch.threads();
  py::gil_scoped_release unlocked;
  quantize_rows(args, threads);
}

}  // namespace
}  // namespace lown

PYBIND11_MODULE(_C, module) {
  using namespace lown;
  torch_objects = new Torch;
  module.def("instruction_sets", &instruction_sets);
  module.def("predict", &bind_predict);
  module.def("try_certify_and_select", &bind_select);
  module.def("select_top", &bind_select_top);
  module.def("quantize_rows", &bind_quantize_rows);
  define_constrained(module, *torch_objects);
  py::class_<KVArena>(module, "KVArena")
      .def(py::init<int64_t>())
      .def("can_allocate", &KVArena::can_allocate)
      .def("allocate", &KVArena::allocate)
      .def("release", &KVArena::release)
      .def("free_tokens", &KVArena::free_tokens)
      .def("grow", &KVArena::grow)
      .def("handles", &KVArena::handles)
      .def("slide_down", &KVArena::slide_down)
      .def("span", &KVArena::span)
      .def("mark_written", &KVArena::mark_written)
      .def("invalidate", &KVArena::invalidate)
      .def("age", &KVArena::age)
      .def("needs_refresh", &KVArena::needs_refresh);
}
