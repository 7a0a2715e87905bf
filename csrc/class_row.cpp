// The best token of each class in one row of logits. `predict_row` brings the row from memory, and
// the classes are found while it is still in the processor's cache.
#include "class_row.h"

#include "gumbel.h"
#include "simd.h"

namespace lown::LOWN_ISA {
namespace {

constexpr int kStep = 4 * kLanes;
constexpr float kLowest = -__builtin_inff();

inline bool any(Words flags) {
  uint64_t pairs[kLanes / 2], merged = 0;
  memcpy(pairs, &flags, sizeof pairs);
  for (const uint64_t pair : pairs) merged |= pair;
  return merged != 0;
}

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
bool is_banned(const LogitRow& row, int64_t token) {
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
  Contest(const LogitRow& row, const ClassBests& bests)
      : row_(row), bests_(bests), temperature_(row.temperature > 0 ? row.temperature : 0.0f) {}

  // No noise can lift a logit by more.
  float reach() const { return temperature_ * kLargestGumbel; }

  void enter(int32_t token, int token_class, float logit) {
    const float best = bests_.noisy_logits[token_class];
    if (!(logit + reach() > best)) return;
    float noisy = logit;
    if (temperature_ > 0) {
      if (drawn_group_ != token / 4) random_ = philox(row_.seed, row_.offset, uint32_t(token / 4));
      drawn_group_ = token / 4;
      if (!(logit + temperature_ * gumbel_ceiling(random_.word[token % 4]) > best)) return;
      noisy += temperature_ * gumbel(random_.word[token % 4]);
    }
    if (noisy > best && !is_banned(row_, token)) {
      bests_.noisy_logits[token_class] = noisy;
      bests_.tokens[token_class] = token;
    }
  }

 private:
  const LogitRow& row_;
  const ClassBests& bests_;
  const float temperature_;
  RandomWords random_{};
  int32_t drawn_group_ = -1;
};

template <typename T>
void scan(const LogitRow& row, const ClassBests& bests) {
  const T* logits = static_cast<const T*>(row.data);
  Contest contest(row, bests);

  // 1. Class 0 holds most tokens. Few beat its best so far, so most steps only compare vectors.
  for (int32_t first = 0; first < row.vocab; first += kStep) {
    const int count = row.vocab - first < kStep ? int(row.vocab - first) : kStep;
    float step[kStep];
    if (row.stride == 1 && count == kStep) {
      Floats largest = splat(kLowest);
      for (int i = 0; i < kStep; i += kLanes) largest = larger(load(logits + first + i), largest);
      if (!any((Words)(largest + contest.reach() > bests.noisy_logits[0]))) continue;
    }
    gather(logits, count, step, [&](int i) { return (first + i) * row.stride; });
    for (int i = 0; i < count; ++i) {
      if (bests.token_classes[first + i] == 0) contest.enter(first + i, 0, step[i]);
    }
  }

  // 2. The other classes' tokens are listed.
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

Prediction class_row(const LogitRow& row, const ClassBests& bests) {
  LogitRow without_noise = row;
  without_noise.temperature = 0;
  const Prediction top = predict_row(without_noise);
  for (int token_class = 0; token_class < bests.width; ++token_class) {
    bests.noisy_logits[token_class] = kLowest;
    bests.tokens[token_class] = 0;
  }
  switch (row.dtype) {
    case DType::kBFloat16: scan<BFloat16>(row, bests); break;
    case DType::kFloat16: scan<Float16>(row, bests); break;
    default: scan<float>(row, bests);
  }
  return top;
}

}  // namespace lown::LOWN_ISA
