#pragma once

#include <string>
#include <vector>

#include "class_row.h"
#include "predict_row.h"
#include "strided.h"

namespace lown {

struct PredictArgs {
  Matrix logits;  // [outer, inner, vocab]: `row_stride` steps along inner
  int64_t outer_stride, outer, inner, vocab;
  std::vector<int64_t> banned;
  PerRow<float> temperature;
  PerRow<int64_t> seed, offset;
  bool offset_is_row;
  int64_t* tokens;
  float* confidence;  // null for the argmax alone
  Score score;
  PerRow<int64_t> top_k;
  PerRow<float> top_p;
  bool tempered;
  int64_t* argmax;  // may be null
};

// The instruction sets that this processor can run, fastest first.
const std::vector<std::string>& instruction_sets();

struct RowScans {
  RowScan* plain;
  ClassScan* by_class;
};

RowScans find_scans(const std::string& instruction_set);

// Sorts the ids, and drops those outside the vocabulary.
void tidy_bans(std::vector<int64_t>& banned, int64_t vocab);

// Below this many logits, waking a thread costs more than it saves.
constexpr int64_t kLogitsWorthThreads = 1 << 16;

void predict(PredictArgs args, const std::string& instruction_set, int threads);

}  // namespace lown
