// The best token of each class in one row of logits. `predict_row` brings the row from memory, and
// the classes are found while it is still in the processor's cache.
#include "class_row.h"

#include "gumbel.h"
#include "predict_blocks.h"

namespace lown::LOWN_ISA {
namespace {

// Writes logits[index(0)] to logits[index(count - 1)] into `step`, as float32.
template <typename T, typename Index>
void gather(const T* logits, int count, float (&step)[kStep], const Index& index) {
  T gathered[kStep] = {};
  for (int i = 0; i < count; ++i) gathered[i] = logits[index(i)];
  for (int i = 0; i < kStep; i += kLanes) {
    const Floats vector = load(gathered + i);
    memcpy(step + i, &vector, sizeof vector);
  }
}

// std::binary_search is a standard template: see simd.h.
bool is_banned(const Logits& row, int64_t token) {
  int64_t low = 0, high = row.banned_count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (row.banned[middle] < token) low = middle + 1; else high = middle;
  }
  return low < row.banned_count && row.banned[low] == token;
}

// Takes each class's tokens in ascending order, so that the lower id wins a tie.
class Contest {
 public:
  Contest(const Logits& row, const RowOptions& options, const ClassBests& bests)
      : row_(row), options_(options), bests_(bests),
        temperature_(options.temperature > 0 ? options.temperature : 0.0f) {}

  // No noise can lift a logit by more.
  float reach() const { return temperature_ * kLargestGumbel; }

  void enter(int32_t token, int token_class, float logit) {
    const float best = bests_.noisy_logits[token_class];
    if (!(logit + reach() > best)) return;
    float noisy = logit;
    if (temperature_ > 0) {
      const int32_t group = token / 4;
      if (drawn_group_ != group) random_ = philox(options_.seed, options_.offset, uint32_t(group));
      drawn_group_ = group;
      if (!(logit + temperature_ * gumbel_ceiling(random_.word[token % 4]) > best)) return;
      noisy += temperature_ * gumbel(random_.word[token % 4]);
    }
    if (noisy > best && !is_banned(row_, token)) {
      bests_.noisy_logits[token_class] = noisy;
      bests_.tokens[token_class] = token;
    }
  }

 private:
  const Logits& row_;
  const RowOptions& options_;
  const ClassBests& bests_;
  const float temperature_;
  RandomWords random_{};
  int32_t drawn_group_ = -1;
};

// Class 0 holds most tokens. Few beat its best so far, so most blocks are skipped by their maxima.
void scan_largest_class(const Logits& row, const float* maxima, const ClassBests& bests,
                        Contest& contest) {
  const auto contenders = [&](Floats logits) {
    return true_lanes(logits + contest.reach() > bests.noisy_logits[0]);
  };
  BlockReader reader(row);
  for (int64_t start = 0; start < row.count; start += kBlock) {
    if (contenders(maxima_of_block(maxima, start)) == 0) continue;
    const Block block = reader.read(start);
    for (int at = 0; at < block.count; at += kLanes) {
      for (unsigned lanes = contenders(load(block.logits + at)); lanes != 0; lanes &= lanes - 1) {
        const int place = at + __builtin_ctz(lanes);
        const int32_t token = int32_t(start + place);
        if (bests.token_classes[token] == 0) contest.enter(token, 0, block.logits[place]);
      }
    }
  }
}

template <typename T>
void scan_listed(const Logits& row, const ClassBests& bests, Contest& contest) {
  const T* logits = static_cast<const T*>(row.data);
  for (int64_t first = 0; first < bests.num_listed; first += kStep) {
    const int count = bests.num_listed - first < kStep ? int(bests.num_listed - first) : kStep;
    const int32_t* tokens = bests.listed + first;
    float step[kStep];
    gather(logits, count, step, [&](int i) { return tokens[i] * row.stride; });
    for (int i = 0; i < count; ++i) {
      contest.enter(tokens[i], bests.token_classes[tokens[i]] & (bests.width - 1), step[i]);
    }
  }
}

}  // namespace

Prediction class_row(const Logits& row, const RowOptions& options, const Workspace& memory,
                     const ClassBests& bests) {
  RowOptions without_noise = options;
  without_noise.temperature = 0;
  const Prediction top = predict_row(row, without_noise, memory);
  for (int token_class = 0; token_class < bests.width; ++token_class) {
    bests.noisy_logits[token_class] = kLowest;
    bests.tokens[token_class] = 0;
  }
  Contest contest(row, options, bests);
  scan_largest_class(row, memory.maxima, bests, contest);
  switch (row.dtype) {
    case DType::kBFloat16: scan_listed<BFloat16>(row, bests, contest); break;
    case DType::kFloat16: scan_listed<Float16>(row, bests, contest); break;
    default: scan_listed<float>(row, bests, contest);
  }
  return top;
}

}  // namespace lown::LOWN_ISA
