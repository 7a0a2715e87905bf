// Shares rows of logits among threads, on the instruction set chosen at run time.
#include "predict.h"

#include <algorithm>
#include <memory>
#include <stdexcept>

namespace lown {

RowScans find_scans(const std::string& name) {
  const auto& usable = instruction_sets();
  if (std::find(usable.begin(), usable.end(), name) == usable.end()) {
    throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
  }
#ifdef LOWN_X86
  if (name == "avx512") return {avx512::predict_row, avx512::class_row};
  if (name == "avx2") return {avx2::predict_row, avx2::class_row};
#endif
  return {portable::predict_row, portable::class_row};
}

void tidy_bans(std::vector<int64_t>& banned, int64_t vocab) {
  const auto outside = [&](int64_t id) { return id < 0 || id >= vocab; };
  banned.erase(std::remove_if(banned.begin(), banned.end(), outside), banned.end());
  std::sort(banned.begin(), banned.end());
}

const std::vector<std::string>& instruction_sets() {
  static const std::vector<std::string> usable = [] {
    std::vector<std::string> names;
#ifdef LOWN_X86
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      names.push_back("avx512");
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.push_back("avx2");
#endif
    names.push_back("portable");
    return names;
  }();
  return usable;
}

void predict(PredictArgs args, const std::string& instruction_set, int threads) {
  RowScan* const scan = find_scans(instruction_set).plain;
  auto& banned = args.banned;
  tidy_bans(banned, args.vocab);

  const int64_t rows = args.outer * args.inner;
  const int64_t item_bytes = args.logits.dtype == DType::kFloat32 ? 4 : 2;
  if (rows * args.vocab < kLogitsWorthThreads) threads = 1;
  const bool has_top_k = args.top_k.data != nullptr || args.top_k.value > 0;
  const bool has_top_p = args.top_p.data != nullptr || args.top_p.value < 1;
  const int64_t list_size = has_top_k || has_top_p ? args.vocab + kMostLanes : 0;
  parallel_ranges(rows, threads, [&](int64_t begin, int64_t end) {
    // Left uninitialised, since a row seldom touches more than the start of each list.
    const std::unique_ptr<float[]> maxima(new float[count_maxima(args.vocab)]);
    const std::unique_ptr<float[]> kept_logits(new float[list_size]);
    const std::unique_ptr<int32_t[]> kept_tokens(new int32_t[list_size]);
    const std::unique_ptr<float[]> scratch(new float[list_size]);
    const Workspace memory{maxima.get(), kept_logits.get(), kept_tokens.get(), scratch.get()};
    for (int64_t row = begin; row < end; ++row) {
      const int64_t start =
          row / args.inner * args.outer_stride + row % args.inner * args.logits.row_stride;
      const Logits logits{
          static_cast<const char*>(args.logits.data) + start * item_bytes,
          args.logits.dtype,
          args.logits.column_stride,
          args.vocab,
          banned.data(),
          static_cast<int64_t>(banned.size()),
          nullptr,
      };
      const RowOptions options{
          args.temperature[row],
          static_cast<uint64_t>(args.seed[row]),
          static_cast<uint64_t>(args.offset_is_row ? row : args.offset[row]),
          args.top_k[row],
          args.top_p[row],
          args.confidence != nullptr,
          args.tempered,
          args.score,
      };
      const Prediction best = scan(logits, options, memory);
      args.tokens[row] = best.token;
      if (args.argmax != nullptr) args.argmax[row] = best.argmax;
      if (args.confidence != nullptr) args.confidence[row] = best.confidence;
    }
  });
}

}  // namespace lown
