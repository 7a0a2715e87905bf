// LOWN's step without a sort: the certified prefix is every candidate ahead of the best one that
// fails, and the top `need` come from a partial selection.
#include "select.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

namespace lown {
namespace {

// Below this many positions, waking a thread costs more than it saves.
constexpr int64_t kPositionsWorthThreads = 1 << 13;

struct Ranked {
  int64_t score;
  int32_t position;
  bool disagrees;
};

constexpr auto ahead = [](const Ranked& a, const Ranked& b) {
  return a.score > b.score || (a.score == b.score && a.position < b.position);
};

constexpr auto disagreement_ahead = [](const Ranked& a, const Ranked& b) {
  return a.disagrees != b.disagrees ? a.disagrees : ahead(a, b);
};

// Integers in the order of the floats, with -0 equal to +0 and NaN last.
template <typename Bits>
void read_scores(const Matrix& from, int64_t row, int64_t length, Bits infinity, int64_t* scores) {
  const char* source = static_cast<const char*>(from.data) + row * from.row_stride * sizeof(Bits);
  for (int64_t i = 0; i < length; ++i) {
    Bits bits;
    std::memcpy(&bits, source + i * from.column_stride * sizeof(Bits), sizeof bits);
    const int64_t magnitude = bits & std::numeric_limits<Bits>::max();
    scores[i] = magnitude > infinity ? -int64_t{infinity} - 1 : bits < 0 ? -magnitude : magnitude;
  }
}

void read_scores(const Matrix& from, int64_t row, int64_t length, int64_t* scores) {
  switch (from.dtype) {
    case DType::kFloat16: return read_scores<int16_t>(from, row, length, 0x7C00, scores);
    case DType::kBFloat16: return read_scores<int16_t>(from, row, length, 0x7F80, scores);
    case DType::kFloat32: return read_scores<int32_t>(from, row, length, 0x7F800000, scores);
    default: return read_scores<int64_t>(from, row, length, 0x7FF0000000000000, scores);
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

template <typename Order>
void unmask_top(Ranked* ranked, int64_t count, int64_t wanted, Order order, bool* unmask) {
  wanted = std::min(wanted, count);
  if (wanted <= 0) return;
  if (wanted <= 8) {
    std::partial_sort(ranked, ranked + wanted, ranked + count, order);
  } else if (wanted < count) {
    std::nth_element(ranked, ranked + wanted, ranked + count, order);
  }
  for (int64_t i = 0; i < wanted; ++i) unmask[ranked[i].position] = true;
}

void select_row(const SelectArgs& args, int64_t row, int64_t* scratch, Ranked* ranked) {
  const int64_t length = args.length;
  const int64_t* text = read_tokens(args.text, row, length, scratch);
  const int64_t* anchor = read_tokens(args.anchor, row, length, scratch + length);
  const int64_t* response = read_tokens(args.response, row, length, scratch + 2 * length);
  int64_t* scores = scratch + 3 * length;
  read_scores(args.confidence, row, length, scores);
  const uint8_t* candidates =
      static_cast<const uint8_t*>(args.candidates.data) + row * args.candidates.row_stride;
  const int64_t candidate_stride = args.candidates.column_stride;

  int64_t count = 0;
  for (int64_t i = 0; i < length; ++i) {
    ranked[count] = {scores[i], int32_t(i), text[i] != anchor[i]};
    count += candidates[i * candidate_stride] != 0;
  }

  const int64_t repeatable = args.repeatable_token[row];
  const auto repeats = [&](const Ranked& here, int64_t neighbour) {
    if (neighbour < 0 || neighbour >= length) return false;
    const int64_t token = anchor[here.position];
    if (anchor[neighbour] != token && response[neighbour] != token) return false;
    const bool passed = candidates[neighbour * candidate_stride] &&
                        ahead({scores[neighbour], int32_t(neighbour), false}, here);
    return token != repeatable && token == (passed ? anchor : response)[neighbour];
  };
  Ranked first_failure{std::numeric_limits<int64_t>::min(), 0, false};
  for (int64_t i = 0; i < count; ++i) {
    const Ranked& here = ranked[i];
    if (ahead(here, first_failure) &&
        (here.disagrees || anchor[here.position] < 0 || repeats(here, here.position - 1) ||
         repeats(here, here.position + 1))) {
      first_failure = here;
    }
  }
  int64_t certified = 0;
  for (int64_t i = 0; i < count; ++i) certified += ahead(ranked[i], first_failure);

  const int64_t need = std::min(std::max<int64_t>(args.k[row], 1), count);
  const bool fresh = args.fresh[row];
  bool* unmask = args.unmask + row * length;
  std::fill_n(unmask, length, false);
  if (fresh && args.disagreement_first[row]) {
    unmask_top(ranked, count, need, disagreement_ahead, unmask);
    unmask_top(ranked, count, args.also_top[row], ahead, unmask);
  } else if (fresh) {
    unmask_top(ranked, count, std::max(need, args.also_top[row]), ahead, unmask);
  } else if (certified >= need && args.whole_prefix[row]) {
    for (int64_t i = 0; i < count; ++i) unmask[ranked[i].position] = ahead(ranked[i], first_failure);
  } else if (certified >= need) {
    unmask_top(ranked, count, need, ahead, unmask);
  }
  args.certified[row] = int32_t(certified);
  args.needs_full[row] = !fresh && certified < need;

  if (args.order != nullptr) {
    std::sort(ranked, ranked + count, ahead);
    int64_t* order = args.order + row * length;
    for (int64_t i = 0; i < length; ++i) order[i] = i < count ? ranked[i].position : -1;
  }
}

}  // namespace

void certify_and_select(const SelectArgs& args, int threads) {
  if (args.length == 0) {  // empty tensors have null pointers
    std::fill_n(args.certified, args.batch, 0);
    std::fill_n(args.needs_full, args.batch, false);
    return;
  }
  if (args.batch * args.length < kPositionsWorthThreads) threads = 1;
  parallel_ranges(args.batch, threads, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> scratch(4 * args.length);
    std::vector<Ranked> ranked(args.length);
    for (int64_t row = begin; row < end; ++row) select_row(args, row, scratch.data(), ranked.data());
  });
}

}  // namespace lown
