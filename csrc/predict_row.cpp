// Argmax, sample and confidence of one row of logits, reading its memory once. A block that
// holds a new maximum is read again while it is still in the first-level cache.
#include "predict_row.h"

#include "gumbel.h"
#include "simd.h"

namespace lown::LOWN_ISA {
namespace {

constexpr int kBlock = 1024;
constexpr int kStep = 4 * kLanes;  // four independent chains hide the latency
constexpr float kLowest = -__builtin_inff();
constexpr float kLog2E = 1.44269504f;
// Terms are summed times 2^64, so that ones below float32's range still add up.
constexpr int kShift = 64;

template <typename T>
float largest(const T* block, int count) {
  Floats best[4] = {splat(kLowest), splat(kLowest), splat(kLowest), splat(kLowest)};
  for (int at = 0; at < count; at += kStep) {
    for (int i = 0; i < 4; ++i) best[i] = larger(load(block + at + i * kLanes), best[i]);
  }
  const Floats merged = larger(larger(best[0], best[1]), larger(best[2], best[3]));
  return fold(merged, [](float a, float b) { return a > b ? a : b; });
}

struct BlockSum {
  float sum;       // of the terms 2^kShift * exp(x - base). NaN if any x is
  float weighted;  // of each term times (x - base), if it was asked for
  float highest;   // the largest x - base. If it is above 0, the sums mean nothing
};

template <bool kWeighted, typename T>
BlockSum sum_exp(const T* block, int count, float base, uintptr_t upcoming) {
  constexpr float kBias = 127 + kShift;
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + kBias;
  constexpr float kScale = 104.353035f;
  Floats sums[4] = {};
  Floats weighted[2] = {};
  Floats highest = splat(kLowest);
  for (int at = 0; at < count; at += kStep) {
    for (unsigned line = 0; line < kStep * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming + at * sizeof(T) + line));
    }
    for (int i = 0; i < 4; ++i) {
      const Floats below_base = load(block + at + i * kLanes) - base;
      const Floats exponent = larger(splat(-kBias), below_base * kLog2E);
      highest = larger(below_base, highest);
      const Floats rounded = exponent + kRounder;
      const Floats f = exponent - (rounded - kRounder);
      // kScale * 2^f on [-1/2, 1/2], within 3e-6. The multipliers are the busiest units, and with a
      // leading coefficient of 1 the first step is a plain addition.
      const Floats power = kScale + f * (72.32961f + f * (25.069876f + f * (5.8340054f + f)));
      const Floats term = power * (Floats)((Words)rounded << 23);
      sums[i] += term;
      // The clamped exponent is finite where a logit is -inf.
      if constexpr (kWeighted) weighted[i % 2] += term * exponent;
    }
  }
  const Floats merged = sums[0] + sums[1] + sums[2] + sums[3];
  const auto add = [](float a, float b) { return a + b; };
  return {fold(merged, add) * (1 / kScale),
          kWeighted ? fold(weighted[0] + weighted[1], add) * (1 / (kScale * kLog2E)) : 0.0f,
          fold(highest, [](float a, float b) { return a > b ? a : b; })};
}

// What the scores need to know of every token but the top one, relative to the row's max.
struct Others {
  double sum = 0, weighted = 0;  // as in BlockSum
  double highest = kLowest;

  void add(const BlockSum& block) {
    sum += block.sum;
    weighted += block.weighted;
    if (block.highest > highest) highest = block.highest;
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

struct Sample {
  float score = kLowest, logit = kLowest;
  int64_t token = 0;

  // Draws noise only for tokens that the largest possible noise could make the winner.
  void update(const LogitRow& row, const float* block, int count, int64_t start) {
    for (int at = 0; at < count; at += 4) {
      const float needed = score - row.temperature * kLargestGumbel;
      if (!(block[at] >= needed || block[at + 1] >= needed || block[at + 2] >= needed ||
            block[at + 3] >= needed)) {
        continue;
      }
      const RandomWords random = philox(row.seed, row.offset, uint32_t((start + at) / 4));
      for (int i = 0; i < 4; ++i) {
        const float value = block[at + i];
        if (!(value + row.temperature * gumbel_ceiling(random.word[i]) > score)) continue;
        const float noisy = value + row.temperature * gumbel(random.word[i]);
        if (noisy > score) *this = {noisy, value, start + at + i};
      }
    }
  }
};

// Writes `count` logits to `buffer` as float32, padded with -inf to a whole step.
template <typename T>
int copy_block(const T* source, int64_t stride, int count, float* buffer) {
  int at = 0;
  for (; stride == 1 && at + kLanes <= count; at += kLanes) {
    const Floats vector = load(source + at);
    memcpy(buffer + at, &vector, sizeof vector);
  }
  for (; at < count; at += kLanes) {
    T gathered[kLanes] = {};
    for (int i = 0; i < kLanes && at + i < count; ++i) gathered[i] = source[(at + i) * stride];
    const Floats vector = load(gathered);
    memcpy(buffer + at, &vector, sizeof vector);
  }
  const int padded = (count + kStep - 1) / kStep * kStep;
  for (at = count; at < padded; ++at) buffer[at] = kLowest;
  return padded;
}

template <typename T, bool kWeighted>
Prediction scan(const LogitRow& row) {
  alignas(64) float buffer[kBlock];
  const bool sampling = row.temperature > 0;
  float row_max = kLowest;
  int64_t argmax = 0, next_ban = 0;
  Others others;
  Sample sample;

  for (int64_t start = 0; start < row.vocab; start += kBlock) {
    const T* source = static_cast<const T*>(row.data) + start * row.stride;
    const uintptr_t upcoming = reinterpret_cast<uintptr_t>(source) + 2 * kBlock * sizeof(T);
    const int count = row.vocab - start < kBlock ? int(row.vocab - start) : kBlock;
    const auto ban_here = [&] {
      return next_ban < row.banned_count && row.banned[next_ban] < start + count;
    };
    // Most blocks hold nothing special, and are read where they lie.
    if (!sampling && row.stride == 1 && count == kBlock && row_max > kLowest && !ban_here()) {
      if (row.confidence) {
        const BlockSum block = sum_exp<kWeighted>(source, kBlock, row_max, upcoming);
        if (block.highest <= 0) {
          others.add(block);
          continue;
        }
      } else if (largest(source, kBlock) <= row_max) {
        continue;
      }
    }

    const int padded = copy_block(source, row.stride, count, buffer);
    while (ban_here()) buffer[row.banned[next_ban++] - start] = kLowest;
    const float block_max = largest(buffer, padded);
    if (sampling && block_max + row.temperature * kLargestGumbel > sample.score) {
      sample.update(row, buffer, padded, start);
    }
    if (block_max > row_max) {
      int at = 0;
      while (buffer[at] != block_max) ++at;
      buffer[at] = kLowest;
      others.take_new_max(double(block_max) - row_max);
      row_max = block_max;
      argmax = start + at;
    }
    const float base = row_max > kLowest ? row_max : 0.0f;
    if (row.confidence) others.add(sum_exp<kWeighted>(buffer, padded, base, upcoming));
  }

  const double below_max = sampling ? double(sample.logit) - row_max : 0.0;
  const double confidence = others.confidence(row.score, below_max);
  return {sampling ? sample.token : argmax,
          __builtin_isfinite(row_max) ? float(confidence) : __builtin_nanf("")};
}

template <typename T>
Prediction scan(const LogitRow& row) {
  return row.score == Score::kEntropy ? scan<T, true>(row) : scan<T, false>(row);
}

}  // namespace

Prediction predict_row(const LogitRow& row) {
  switch (row.dtype) {
    case DType::kBFloat16: return scan<BFloat16>(row);
    case DType::kFloat16: return scan<Float16>(row);
    default: return scan<float>(row);
  }
}

}  // namespace lown::LOWN_ISA
