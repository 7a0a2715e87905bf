// What each pass over a row of logits is made of. Internal linkage: see simd.h.
//
// The first pass leaves each block's maxima, one for each vector lane. With them, later passes skip
// the blocks that cannot matter, which in a peaked row are nearly all.
#pragma once

#include "predict_row.h"
#include "simd.h"

namespace lown {
namespace {

static_assert(kLanes <= kMostLanes);
constexpr int kStep = 4 * kLanes;  // four independent chains hide the latency
constexpr float kLowest = -__builtin_inff();
constexpr float kLog2E = 1.44269504f;
// Terms are summed times 2^64, so that ones below float32's range still add up.
constexpr int kShift = 64;
constexpr float kBias = 127 + kShift;
constexpr float kPolynomialScale = 104.353035f;

inline float largest_lane(Floats vector) {
  return fold(vector, [](float a, float b) { return a > b ? a : b; });
}

inline float sum_of_lanes(Floats vector) {
  return fold(vector, [](float a, float b) { return a + b; });
}

// Returns kPolynomialScale * 2^(kShift + exponent). The lowest exponent is -kBias, which gives 0.
inline Floats scaled_exp2(Floats exponent) {
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + kBias;
  const Floats rounded = exponent + kRounder;
  const Floats f = exponent - (rounded - kRounder);
  // kPolynomialScale * 2^f on [-1/2, 1/2], within 3e-6. The multipliers are the busiest units, and
  // with a leading coefficient of 1 the first step is a plain addition.
  const Floats power =
      kPolynomialScale + f * (72.32961f + f * (25.069876f + f * (5.8340054f + f)));
  return power * (Floats)((Words)rounded << 23);
}

inline Floats maxima_of_block(const float* maxima, int64_t start) {
  return load(maxima + start / kBlock * kLanes);
}

inline bool block_reaches(const float* maxima, int64_t start, float floor) {
  return true_lanes(maxima_of_block(maxima, start) >= floor) != 0;
}

// Writes `count` logits to `buffer` as float32, padded with -inf to a whole step.
template <typename T>
int copy_block(const T* source, int64_t stride, int count, float* buffer) {
  int at = 0;
  for (; stride == 1 && at + kLanes <= count; at += kLanes) store(buffer + at, load(source + at));
  for (; at < count; at += kLanes) {
    T gathered[kLanes] = {};
    for (int i = 0; i < kLanes && at + i < count; ++i) gathered[i] = source[(at + i) * stride];
    store(buffer + at, load(gathered));
  }
  const int padded = (count + kStep - 1) / kStep * kStep;
  for (at = count; at < padded; ++at) buffer[at] = kLowest;
  return padded;
}

struct Block {
  const float* logits;
  int count;  // a whole number of steps
};

// Gives blocks as float32, with -inf for each banned token. They must be asked for in rising order.
class BlockReader {
 public:
  alignas(64) float buffer[kBlock];

  explicit BlockReader(const Logits& logits) : logits_(logits) {}

  // Whether the block can be read where it lies: it is whole, contiguous and free of bans.
  bool is_plain(int64_t start) {
    return logits_.stride == 1 && start + kBlock <= logits_.count && !has_ban(start);
  }

  Block read(int64_t start) {
    const bool in_place = logits_.dtype == DType::kFloat32 && is_plain(start);
    if (in_place) return {static_cast<const float*>(logits_.data) + start, kBlock};
    return {buffer, copy(start)};
  }

  // Fills `buffer`, and returns the padded count.
  int copy(int64_t start) {
    const int padded = logits_.dtype == DType::kBFloat16  ? copy_as<BFloat16>(start)
                       : logits_.dtype == DType::kFloat16 ? copy_as<Float16>(start)
                                                          : copy_as<float>(start);
    while (has_ban(start)) buffer[logits_.banned[next_ban_++] - start] = kLowest;
    return padded;
  }

 private:
  bool has_ban(int64_t start) {
    while (next_ban_ < logits_.banned_count && logits_.banned[next_ban_] < start) ++next_ban_;
    return next_ban_ < logits_.banned_count && logits_.banned[next_ban_] < start + kBlock;
  }

  template <typename T>
  int copy_as(int64_t start) {
    const T* source = static_cast<const T*>(logits_.data) + start * logits_.stride;
    const int count = logits_.count - start < kBlock ? int(logits_.count - start) : kBlock;
    return copy_block(source, logits_.stride, count, buffer);
  }

  const Logits logits_;
  int64_t next_ban_ = 0;
};

inline int64_t token_at(const Logits& logits, int64_t place) {
  return logits.tokens == nullptr ? place : logits.tokens[place];
}

}  // namespace
}  // namespace lown
