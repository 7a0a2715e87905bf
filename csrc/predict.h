#pragma once

#include <string>
#include <vector>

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

void predict(PredictArgs args, const std::string& instruction_set, int threads);

}  // namespace lown
