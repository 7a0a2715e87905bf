// Argmax, sample and confidence of one row of logits. Its memory is read once, and any later pass
// finds it in the cache.
#include "predict_row.h"

#include "predict_blocks.h"
#include "predict_filters.h"
#include "predict_sample.h"

namespace lown::LOWN_ISA {
namespace {

// TEMPERATURE_RANGE in lown_kernels/scores.py.
constexpr float kLeastTemperature = 1e-30f, kMostTemperature = 1e30f;

struct BlockSum {
  Floats maxima;   // of x, in each lane. If one is above the base, the sums mean nothing
  float sum;       // of the terms 2^kShift * exp(scale * (x - base)). NaN if any x is
  float weighted;  // of each term times scale * (x - base), if it was asked for
};

// What a pass adds up. With no terms, the sum is 0 or NaN.
enum class Sums { kNoTerms, kTerms, kWeightedTerms };

template <Sums kSums, typename T>
BlockSum sum_exp(const T* block, int count, float base, float scale, uintptr_t upcoming) {
  Floats sums[4] = {};
  Floats weighted[2] = {};
  Floats maxima[2] = {splat(kLowest), splat(kLowest)};
  for (int at = 0; at < count; at += kStep) {
    for (unsigned line = 0; line < kStep * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming + at * sizeof(T) + line));
    }
    for (int i = 0; i < 4; ++i) {
      const Floats logits = load(block + at + i * kLanes);
      maxima[i % 2] = larger(logits, maxima[i % 2]);
      if constexpr (kSums == Sums::kNoTerms) {
        sums[i] = (Floats)((Words)sums[i] | (Words)(logits != logits));
      } else {
        // The clamped exponent is finite where a logit is -inf.
        const Floats exponent = larger(splat(-kBias), (logits - base) * (scale * kLog2E));
        const Floats term = scaled_exp2(exponent);
        sums[i] += term;
        if constexpr (kSums == Sums::kWeightedTerms) weighted[i % 2] += term * exponent;
      }
    }
  }
  BlockSum total{larger(maxima[0], maxima[1]), 0, 0};
  total.sum = sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]) * (1 / kPolynomialScale);
  if constexpr (kSums == Sums::kWeightedTerms) {
    total.weighted = sum_of_lanes(weighted[0] + weighted[1]) * (1 / (kPolynomialScale * kLog2E));
  }
  return total;
}

// What the scores need to know of every token but the top one, relative to the row's max.
struct Others {
  double sum = 0, weighted = 0;  // as in BlockSum
  double highest = kLowest;

  void add(const BlockSum& block, double block_highest) {
    sum += block.sum;
    weighted += block.weighted;
    if (block_highest > highest) highest = block_highest;
  }

  // The top token joins the others, since a new one is `rise` above it.
  void take_new_max(double rise) {
    const double scale = __builtin_exp(-rise);
    sum += 0x1p64;
    weighted = scale > 0 ? (weighted - rise * sum) * scale : 0;
    sum *= scale;
    highest = -rise;
  }

  double confidence(Score score, double chosen_below_max) const {
    const double row_sum = 1 + sum * 0x1p-64;
    const double log_sum = __builtin_log1p(sum * 0x1p-64);
    switch (score) {
      case Score::kMargin: return -__builtin_expm1(highest) / row_sum;
      case Score::kLogMargin: return __builtin_log1p(-__builtin_exp(highest)) - log_sum;
      case Score::kEntropy: return weighted * 0x1p-64 / row_sum - log_sum;
      default: return chosen_below_max - log_sum;
    }
  }
};

struct Summary {
  float max = kLowest;
  int64_t argmax = 0;  // a place
  Others others;

  bool has_nan() const { return __builtin_isnan(others.sum); }
};

// Sums the logits from `floor` up, each times `scale`, and writes each block's maxima. With a floor
// above -inf, an earlier pass must have written them.
template <Sums kSums, typename T>
Summary summarise(const Logits& logits, float scale, float floor, float* maxima) {
  BlockReader reader(logits);
  float* const buffer = reader.buffer;
  const bool has_floor = floor > kLowest;
  Summary row;

  for (int64_t start = 0; start < logits.count; start += kBlock) {
    if (has_floor && !block_reaches(maxima, start, floor)) continue;
    float* const block_maxima = maxima + start / kBlock * kLanes;
    const T* source = static_cast<const T*>(logits.data) + start * logits.stride;
    const uintptr_t upcoming = reinterpret_cast<uintptr_t>(source) + 2 * kBlock * sizeof(T);
    // Most blocks hold nothing special, and are read where they lie.
    if (!has_floor && row.max > kLowest && reader.is_plain(start)) {
      const BlockSum block = sum_exp<kSums>(source, kBlock, row.max, scale, upcoming);
      const float highest = largest_lane(block.maxima) - row.max;
      if (highest <= 0) {
        store(block_maxima, block.maxima);
        row.others.add(block, double(highest) * scale);
        continue;
      }
    }

    const int padded = reader.copy(start);
    for (int at = 0; has_floor && at < padded; ++at) {
      buffer[at] = buffer[at] < floor ? kLowest : buffer[at];
    }
    const Floats lane_maxima = sum_exp<Sums::kNoTerms>(buffer, padded, 0, 0, upcoming).maxima;
    store(block_maxima, lane_maxima);
    const float block_max = largest_lane(lane_maxima);
    if (block_max > row.max) {
      int at = 0;
      while (buffer[at] != block_max) ++at;
      buffer[at] = kLowest;
      row.others.take_new_max((double(block_max) - row.max) * scale);
      row.max = block_max;
      row.argmax = start + at;
    }
    const float base = row.max > kLowest ? row.max : 0.0f;
    const BlockSum block = sum_exp<kSums>(buffer, padded, base, scale, upcoming);
    row.others.add(block, double(largest_lane(block.maxima) - base) * scale);
  }
  return row;
}

template <Sums kSums>
Summary summarise(const Logits& logits, float scale, float floor, float* maxima) {
  switch (logits.dtype) {
    case DType::kBFloat16: return summarise<kSums, BFloat16>(logits, scale, floor, maxima);
    case DType::kFloat16: return summarise<kSums, Float16>(logits, scale, floor, maxima);
    default: return summarise<kSums, float>(logits, scale, floor, maxima);
  }
}

}  // namespace

Prediction predict_row(const Logits& row, const RowOptions& options, const Workspace& memory) {
  const bool sampling = options.temperature > 0;
  const bool has_top_k = options.top_k > 0 && options.top_k < row.count;
  const bool has_top_p = sampling && options.top_p < 1;
  const float temperature =
      __builtin_fminf(__builtin_fmaxf(options.temperature, kLeastTemperature), kMostTemperature);
  const float scale = options.tempered && sampling ? 1 / temperature : 1;
  const bool scores_nucleus = options.tempered && has_top_p;
  const auto survey = [&](const Logits& logits) {
    return summarise<Sums::kNoTerms>(logits, 1, kLowest, memory.maxima);
  };
  const auto sum_up = [&](const Logits& logits, float floor) {
    return options.score == Score::kEntropy
               ? summarise<Sums::kWeightedTerms>(logits, scale, floor, memory.maxima)
               : summarise<Sums::kTerms>(logits, scale, floor, memory.maxima);
  };

  // 1. Shorten the row to its top_k.
  Logits logits = row;
  bool has_nan = false;
  if (has_top_k) {
    has_nan = survey(row).has_nan();
    logits = keep_top_k(row, options.top_k, memory);
  }

  // 2. Find the top token, and the sums that the score needs.
  const bool sums_now = options.confidence && !scores_nucleus;
  Summary summary = sums_now ? sum_up(logits, kLowest) : survey(logits);
  has_nan |= summary.has_nan();
  const int64_t argmax = summary.max > kLowest ? token_at(logits, summary.argmax) : 0;
  if (!__builtin_isfinite(summary.max)) return {argmax, argmax, __builtin_nanf("")};

  // 3. Sample. A token that wins among all the logits also wins among those that top_p keeps, if it
  // is one of them. So their floor is found only if it is not, or for the score.
  const Choice top{argmax, summary.max};
  const Nucleus nucleus(logits, summary.max, temperature, options.top_p);
  Choice choice = top;
  if (sampling && !scores_nucleus) choice = sample(logits, kLowest, top, options, memory.maxima);
  if (scores_nucleus || (has_top_p && !nucleus.holds(choice.logit))) {
    const float floor = nucleus.floor(memory);
    choice = sample(logits, floor, top, options, memory.maxima);
    if (scores_nucleus) summary = sum_up(logits, floor);
  }

  // 4. Score.
  const double below_max = (double(choice.logit) - summary.max) * scale;
  const double confidence = summary.others.confidence(options.score, below_max);
  return {choice.token, argmax, has_nan ? __builtin_nanf("") : float(confidence)};
}

}  // namespace lown::LOWN_ISA
