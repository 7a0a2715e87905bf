// LOWN's step without a sort. Each candidate gets one key that holds its whole place in the order:
// the certified prefix is every key above the largest that fails.
#include "select.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>

namespace lown {
namespace {

// Below this many positions, waking a thread costs more than it saves.
constexpr int64_t kPositionsWorthThreads = 1 << 13;

// A key is: disagreement (1 bit), score (32 bits), inverted position (16 bits).
constexpr int kPositionBits = 16;
constexpr int64_t kLastPosition = (1 << kPositionBits) - 1;
constexpr int kDisagreementBit = kPositionBits + 32;
constexpr int64_t kNoCandidate = -1;

int64_t position_of(int64_t key) { return kLastPosition - (key & kLastPosition); }

// A non-negative integer in the order of the floats, with -0 equal to +0 and NaN last.
template <typename Bits, Bits kInfinity>
uint64_t score_at(const Matrix& from, int64_t row, int64_t i) {
  Bits bits;
  const int64_t at = row * from.row_stride + i * from.column_stride;
  std::memcpy(&bits, static_cast<const char*>(from.data) + at * sizeof bits, sizeof bits);
  const uint64_t magnitude = bits & std::numeric_limits<Bits>::max(), zero = uint64_t{kInfinity} + 1;
  const uint64_t sign = -uint64_t{bits < 0};  // no branch: signs may be random
  return magnitude > kInfinity ? 0 : zero + ((magnitude ^ sign) - sign);
}

// Returns the number of candidates.
template <typename Score>
int64_t pack_keys(const Matrix candidates, int64_t row, int64_t length, Score score, int64_t* keys) {
  const uint8_t* flags = static_cast<const uint8_t*>(candidates.data) + row * candidates.row_stride;
  int64_t count = 0;
  for (int64_t i = 0; i < length; ++i) {
    const int64_t is_candidate = flags[i * candidates.column_stride] != 0;
    keys[i] = int64_t(score(i) << kPositionBits | (kLastPosition - i)) | (is_candidate - 1);
    count += is_candidate;
  }
  return count;
}

int64_t make_keys(const SelectArgs& args, int64_t row, int64_t* keys, int64_t* spare) {
  const Matrix from = args.confidence;
  const int64_t length = args.length;
  const auto pack = [&](auto score) { return pack_keys(args.candidates, row, length, score, keys); };
  switch (from.dtype) {
    case DType::kFloat16:
      return pack([=](int64_t i) { return score_at<int16_t, 0x7C00>(from, row, i); });
    case DType::kBFloat16:
      return pack([=](int64_t i) { return score_at<int16_t, 0x7F80>(from, row, i); });
    case DType::kFloat32:
      return pack([=](int64_t i) { return score_at<int32_t, 0x7F800000>(from, row, i); });
    default:  // float64 does not fit in a key: stand in for it the count of lower scores
      const auto wide = [=](int64_t i) { return score_at<int64_t, 0x7FF0000000000000>(from, row, i); };
      uint64_t* sorted = reinterpret_cast<uint64_t*>(spare);
      for (int64_t i = 0; i < length; ++i) sorted[i] = wide(i);
      std::sort(sorted, sorted + length);
      return pack([=](int64_t i) { return std::lower_bound(sorted, sorted + length, wide(i)) - sorted; });
  }
}

// A row as contiguous int64: in place if it is that already, else in `buffer`.
const int64_t* read_tokens(const Matrix& from, int64_t row, int64_t length, int64_t* buffer) {
  const int64_t start = row * from.row_stride;
  if (from.dtype == DType::kInt64) {
    const int64_t* source = static_cast<const int64_t*>(from.data) + start;
    if (from.column_stride == 1) return source;
    for (int64_t i = 0; i < length; ++i) buffer[i] = source[i * from.column_stride];
  } else {
    const int32_t* source = static_cast<const int32_t*>(from.data) + start;
    for (int64_t i = 0; i < length; ++i) buffer[i] = source[i * from.column_stride];
  }
  return buffer;
}

// Unmasks the positions of the `wanted` largest of key(0) ... key(length - 1).
template <typename Key>
void unmask_top(Key key, int64_t length, int64_t wanted, int64_t* top, bool* unmask) {
  if (wanted <= 0) return;
  if (wanted <= 16) {  // an insertion sort, which few keys enter
    std::fill_n(top, wanted, kNoCandidate);
    for (int64_t i = 0, least = kNoCandidate; i < length; ++i) {
      if (const int64_t entering = key(i); entering > least) {
        int64_t at = wanted - 1;
        for (; at > 0 && top[at - 1] < entering; --at) top[at] = top[at - 1];
        top[at] = entering;
        least = top[wanted - 1];
      }
    }
  } else {
    for (int64_t i = 0; i < length; ++i) top[i] = key(i);
    std::nth_element(top, top + wanted - 1, top + length, std::greater<>());
  }
  for (int64_t i = 0; i < wanted; ++i) unmask[position_of(top[i])] = true;
}

float confidence_at(const Matrix& from, int64_t row, int64_t i) {
  const int64_t at = row * from.row_stride + i * from.column_stride;
  if (from.dtype == DType::kFloat32) return static_cast<const float*>(from.data)[at];
  if (from.dtype == DType::kFloat64) return float(static_cast<const double*>(from.data)[at]);
  const uint32_t half = static_cast<const uint16_t*>(from.data)[at];
  const bool is_bfloat16 = from.dtype == DType::kBFloat16;
  uint32_t bits = half << 16;
  if (!is_bfloat16) {
    const uint32_t not_finite = (half & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
    bits = (half & 0x8000) << 16 | (half & 0x7FFF) << 13 | not_finite;
  }
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return is_bfloat16 ? value : value * 0x1p112f;  // which moves the exponent's bias
}

// Returns how many of the `count` keys that lead the row's order meet the rule. Sorts them.
int64_t count_sure(const SelectArgs& args, const ConfidenceRule& rule, int64_t row, int64_t* keys,
                   int64_t count) {
  if (count == 0) return 0;
  const float factor = rule.factor[row];
  const float threshold = rule.threshold[row];
  std::sort(keys, keys + count, std::greater<>());
  const bool has_positive = confidence_at(args.confidence, row, position_of(keys[0])) > 0;
  const bool are_logarithms =
      args.scale == Scale::kLogarithms || (args.scale == Scale::kGuess && !has_positive);
  for (int64_t n = 1; n <= count; ++n) {
    const double value = confidence_at(args.confidence, row, position_of(keys[n - 1]));
    const double probability = are_logarithms ? std::exp(value) : value;
    const bool within_factor = factor <= 0 || float(n + 1) * float(1 - probability) <= factor;
    const bool within_threshold = threshold <= 0 || probability >= threshold;
    if (!within_factor || !within_threshold) return n - 1;
  }
  return count;
}

// Returns how many of the row's candidates meet `parallel`, or 0 if it is off.
int64_t count_parallel(const SelectArgs& args, int64_t row, const int64_t* keys, int64_t* spare) {
  if (!args.parallel.is_on(row)) return 0;
  const int64_t* end = std::remove_copy(keys, keys + args.length, spare, kNoCandidate);
  return count_sure(args, args.parallel, row, spare, end - spare);
}

// Returns how many of the row's candidates come after entropies that sum to at most its bound.
int64_t count_within_bound(const SelectArgs& args, int64_t row, const int64_t* keys, int64_t* heap) {
  const float bound = args.entropy_bound[row];
  const int64_t count = std::remove_copy(keys, keys + args.length, heap, kNoCandidate) - heap;
  std::make_heap(heap, heap + count);
  int64_t taken = 0;
  for (double sum = 0; taken < count && sum <= bound; ++taken) {
    const float entropy = -confidence_at(args.confidence, row, position_of(heap[0]));
    if (std::isnan(entropy)) break;
    sum += std::max(entropy, 0.0f);
    std::pop_heap(heap, heap + count - taken);
  }
  return taken;
}

void select_row(const SelectArgs& args, int64_t row, int64_t* scratch) {
  const int64_t length = args.length;
  const int64_t* text = read_tokens(args.text, row, length, scratch);
  const int64_t* anchor = read_tokens(args.anchor, row, length, scratch + length);
  const int64_t* response = read_tokens(args.response, row, length, scratch + 2 * length);
  int64_t *keys = scratch + 3 * length, *spare = scratch + 4 * length;
  const int64_t count = make_keys(args, row, keys, spare);

  const int64_t repeatable = args.repeatable_token[row];
  const auto repeats = [&](int64_t i, int64_t neighbour) {
    if (neighbour < 0 || neighbour >= length || anchor[i] == repeatable) return false;
    return anchor[i] == (keys[neighbour] > keys[i] ? anchor : response)[neighbour];
  };
  // Only a key above the worst failure so far can be certified, and few are.
  int64_t failure = kNoCandidate, passed = 0;
  for (int64_t i = 0; i < length; ++i) {
    if (keys[i] <= failure) continue;
    if (text[i] != anchor[i] || anchor[i] < 0 || repeats(i, i - 1) || repeats(i, i + 1)) {
      failure = keys[i];
    } else {
      spare[passed++] = keys[i];
    }
  }
  int64_t certified = 0;
  for (int64_t i = 0; i < passed; ++i) {
    spare[certified] = spare[i];
    certified += spare[i] > failure;
  }

  const int64_t need = std::min(std::max<int64_t>(args.k[row], 1), count);
  const bool fresh = args.fresh[row];
  const auto plain = [&](int64_t i) { return keys[i]; };
  const auto promoted = [&](int64_t i) {
    return keys[i] | int64_t{text[i] != anchor[i]} << kDisagreementBit;
  };
  bool* unmask = args.unmask + row * length;
  std::fill_n(unmask, length, false);
  if (fresh) {
    args.disagreement_first[row] ? unmask_top(promoted, length, need, spare, unmask)
                                 : unmask_top(plain, length, need, spare, unmask);
    int64_t top = std::max(std::min(args.also_top[row], count), count_parallel(args, row, keys, spare));
    if (args.take_last[row] && top == count - 1) top = count;
    unmask_top(plain, length, top, spare, unmask);
  } else if (certified >= need && args.whole_prefix[row]) {
    const int64_t accepted =
        args.accept.is_on(row) ? count_sure(args, args.accept, row, spare, certified) : certified;
    const int64_t wanted = std::max(need, accepted);
    for (int64_t i = 0; i < wanted; ++i) unmask[position_of(spare[i])] = true;
  } else if (certified >= need) {
    unmask_top(plain, length, need, spare, unmask);
  }
  args.certified[row] = int32_t(certified);
  args.needs_full[row] = !fresh && certified < need;

  if (args.order != nullptr) {
    std::sort(keys, keys + length, std::greater<>());
    int64_t* order = args.order + row * length;
    for (int64_t i = 0; i < length; ++i) order[i] = i < count ? position_of(keys[i]) : -1;
  }
}

void select_top_row(const SelectArgs& args, int64_t row, int64_t* scratch) {
  int64_t* keys = scratch;
  int64_t* spare = scratch + args.length;
  const int64_t count = make_keys(args, row, keys, spare);
  bool* unmask = args.unmask + row * args.length;
  std::fill_n(unmask, args.length, false);
  const auto key = [&](int64_t i) { return keys[i]; };
  int64_t sure = count_parallel(args, row, keys, spare);
  if (args.entropy_bound[row] > 0) {
    const int64_t within = count_within_bound(args, row, keys, spare);
    sure = args.parallel.is_on(row) ? std::min(sure, within) : within;
  }
  const int64_t wanted = std::max(std::min(args.k[row], count), sure);
  unmask_top(key, args.length, wanted, spare, unmask);
}

template <typename SelectRow>
void for_each_row(const SelectArgs& args, int threads, SelectRow select) {
  if (args.batch * args.length < kPositionsWorthThreads) threads = 1;
  parallel_ranges(args.batch, threads, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<int64_t[]> scratch(new int64_t[5 * args.length]);
    for (int64_t row = begin; row < end; ++row) select(args, row, scratch.get());
  });
}

}  // namespace

void select_top(const SelectArgs& args, int threads) {
  if (args.length > 0) for_each_row(args, threads, select_top_row);
}

void certify_and_select(const SelectArgs& args, int threads) {
  if (args.length == 0) {  // empty tensors have null pointers
    std::fill_n(args.certified, args.batch, 0);
    std::fill_n(args.needs_full, args.batch, false);
    return;
  }
  for_each_row(args, threads, select_row);
}

}  // namespace lown
