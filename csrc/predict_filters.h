// top_k and top_p of one row, with no sort. Internal linkage: see simd.h.
//
// Each keeps the logits from a floor up: the largest logit at which the weights, summed from the
// top, reach a target. For top_k each logit weighs 1, and for top_p its probability. A histogram
// shows which bin holds the floor, and the search goes on among that bin's logits alone.
#pragma once

#include "predict_blocks.h"

namespace lown {
namespace {

constexpr int kBins = 256;
constexpr float kLargestFinite = __FLT_MAX__;

struct Shortlist {
  Logits logits;
  float low, high;
};

// Copies the logits from `low` up that `is_wanted` picks, and their tokens unless `tokens` is null.
// It may overwrite its input. `maxima` may be null.
template <typename IsWanted>
Shortlist gather(const Logits& logits, const float* maxima, float low, IsWanted is_wanted,
                 float* values, int32_t* tokens) {
  int64_t count = 0;
  float lowest = -kLowest, highest = kLowest;
  BlockReader reader(logits);
  for (int64_t start = 0; start < logits.count; start += kBlock) {
    if (maxima != nullptr && !block_reaches(maxima, start, low)) continue;
    const Block block = reader.read(start);
    for (int at = 0; at < block.count; at += kLanes) {
      const Floats vector = load(block.logits + at);
      unsigned lanes = true_lanes((vector >= low) & is_wanted(vector));
      for (; lanes != 0; lanes &= lanes - 1) {
        const int place = at + __builtin_ctz(lanes);
        const float logit = block.logits[place];
        if (tokens != nullptr) tokens[count] = token_at(logits, start + place);
        values[count++] = logit;
        lowest = logit < lowest ? logit : lowest;
        highest = logit > highest ? logit : highest;
      }
    }
  }
  return {{values, DType::kFloat32, 1, count, nullptr, 0, tokens}, lowest, highest};
}

// Even bins from `high` down to `low`. The bin kBins takes whatever is below them, and NaN.
class Bins {
 public:
  // The scale is applied as its root twice, since for a tiny range it would overflow.
  Bins(float low, float high)
      : low_(low), high_(high), range_(__builtin_fminf(high - low, kLargestFinite)),
        root_scale_(__builtin_sqrt((kBins - 1.0) / range_)) {}

  Ints of(Floats logits) const {
    const Floats distance = -larger(logits - high_, splat(-range_));
    const Ints bins = __builtin_convertvector(distance * root_scale_ * root_scale_, Ints);
    return logits >= low_ ? bins : kBins;
  }

 private:
  const float low_, high_, range_, root_scale_;
};

// Writes the weight of each bin, and returns that of all the logits.
template <typename Weigh>
double histogram(const Logits& logits, const float* maxima, float low, const Bins& bins,
                 Weigh weigh, double (&weights)[kBins]) {
  // With several copies, an addition seldom waits for an earlier one to the same bin.
  constexpr int kCopies = 4;
  double copies[kCopies][kBins + 1] = {};
  alignas(64) float block_weights[kBlock];
  alignas(64) int32_t block_bins[kBlock];
  double total = 0;
  BlockReader reader(logits);
  for (int64_t start = 0; start < logits.count; start += kBlock) {
    const Block block = reader.read(start);
    const bool is_binned = maxima == nullptr || block_reaches(maxima, start, low);
    Floats sum = {};
    for (int at = 0; at < block.count; at += kLanes) {
      const Floats vector = load(block.logits + at), weight = weigh(vector);
      sum += weight;
      if (!is_binned) continue;
      store(block_weights + at, weight);
      store(block_bins + at, bins.of(vector));
    }
    if (!is_binned) total += sum_of_lanes(sum);
    for (int at = 0; is_binned && at < block.count; at += kCopies) {
      for (int i = 0; i < kCopies; ++i) copies[i][block_bins[at + i]] += block_weights[at + i];
    }
  }
  for (int bin = 0; bin <= kBins; ++bin) {
    double weight = 0;
    for (const auto& copy : copies) weight += copy[bin];
    if (bin < kBins) weights[bin] = weight;
    total += weight;
  }
  return total;
}

// The floor must lie in the list's range, whose `high` is its largest logit. `target_of` takes the
// weight of all the logits. If the target is never reached, the floor is the smallest logit.
template <typename Weigh, typename TargetOf>
float find_floor(Shortlist list, const float* maxima, Weigh weigh, TargetOf target_of,
                 float* scratch) {
  double target = 0;
  for (bool is_first = true; list.high - list.low > 0; is_first = false) {
    const Bins bins(list.low, list.high);
    double weights[kBins];
    const double total = histogram(list.logits, maxima, list.low, bins, weigh, weights);
    if (is_first) target = target_of(total);

    int floor_bin = 0;
    for (int bin = 1; bin < kBins && weights[floor_bin] < target; ++bin) {
      if (weights[bin] == 0) continue;
      target -= weights[floor_bin];
      floor_bin = bin;
    }
    const auto is_in_bin = [&](Floats vector) { return bins.of(vector) == floor_bin; };
    list = gather(list.logits, maxima, list.low, is_in_bin, scratch, nullptr);
    maxima = nullptr;
  }
  return list.low;
}

// Returns the k largest logits that are above -inf, and their ties. Needs the row's maxima.
inline Logits keep_top_k(const Logits& row, int64_t k, const Workspace& memory) {
  const auto all = [](Floats) { return Ints{} - 1; };
  const auto kth_largest = [&](Shortlist list) {
    if (list.logits.count < k) return -kLargestFinite;
    // A distance from +inf means nothing, and that row's result is its first +inf whatever is kept.
    if (list.high > kLargestFinite) return list.high;
    const auto one_each = [](Floats) { return splat(1); };
    return find_floor(list, nullptr, one_each, [&](double) { return double(k); }, memory.scratch);
  };

  // Each of the maxima is a logit, so the k-th largest of them is at most the floor, and near it.
  const int64_t blocks = (row.count + kBlock - 1) / kBlock;
  const Logits maxima{memory.maxima, DType::kFloat32, 1, blocks * kLanes, nullptr, 0, nullptr};
  const float bound =
      kth_largest(gather(maxima, nullptr, -kLargestFinite, all, memory.scratch, nullptr));
  const Shortlist near =
      gather(row, memory.maxima, bound, all, memory.kept_logits, memory.kept_tokens);
  const float floor = kth_largest(near);
  if (floor <= near.low) return near.logits;
  return gather(near.logits, nullptr, floor, all, memory.kept_logits, memory.kept_tokens).logits;
}

// The logits that top_p keeps.
class Nucleus {
 public:
  Nucleus(const Logits& logits, float max, float temperature, float top_p)
      : logits_(logits), max_(max), temperature_(temperature), top_p_(top_p) {}

  // This takes a fraction of the time of finding the floor.
  bool holds(float logit) const {
    if (logit == max_) return true;
    double total = 0, above = 0;
    BlockReader reader(logits_);
    for (int64_t start = 0; start < logits_.count; start += kBlock) {
      const Block block = reader.read(start);
      Floats block_total = {}, block_above = {};
      for (int at = 0; at < block.count; at += kLanes) {
        const Floats vector = load(block.logits + at), weight = weigh(vector);
        block_total += weight;
        block_above += vector > logit ? weight : 0;
      }
      total += sum_of_lanes(block_total);
      above += sum_of_lanes(block_above);
    }
    return above < top_p_ * total;
  }

  // Returns the smallest of them. Needs the logits' maxima.
  float floor(const Workspace& memory) const {
    if (top_p_ <= 0) return max_;
    // All the logits below this weigh less than 1 - top_p times the top one alone.
    const float bound = max_ + temperature_ * __builtin_logf(0.9f * (1 - top_p_) / logits_.count);
    const Shortlist list{logits_, __builtin_fmaxf(bound, -kLargestFinite), max_};
    const auto weight = [*this](Floats vector) { return weigh(vector); };
    const auto share = [*this](double total) { return top_p_ * total; };
    return find_floor(list, memory.maxima, weight, share, memory.scratch);
  }

 private:
  // `larger` turns NaN into the exponent that weighs nothing.
  Floats weigh(Floats vector) const {
    return scaled_exp2(larger((vector - max_) * scale_, splat(-kBias)));
  }

  const Logits logits_;
  const float max_, temperature_, top_p_, scale_ = kLog2E / temperature_;
};

}  // namespace
}  // namespace lown
