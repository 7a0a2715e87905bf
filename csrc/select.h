#pragma once

#include "strided.h"

namespace lown {

// The n-th highest probability c is sure if (n + 1) * (1 - c) <= factor and c >= threshold.
struct ConfidenceRule {
  PerRow<float> factor, threshold;  // 0 is off

  bool is_on(int64_t row) const { return factor[row] > 0 || threshold[row] > 0; }
};

// What the confidences are, with the codes of lown_kernels/rules.py.
enum class Scale { kProbabilities, kLogarithms, kGuess };

struct SelectArgs {
  int64_t batch, length;
  Matrix text, anchor, confidence, response, candidates;
  PerRow<int64_t> k, fresh, whole_prefix, disagreement_first, also_top, repeatable_token, take_last;
  ConfidenceRule accept, parallel;
  PerRow<float> entropy_bound;  // for select_top alone; 0 is off
  Scale scale;
  // Contiguous outputs. `order` is null unless it was asked for.
  bool* unmask;
  bool* needs_full;
  int32_t* certified;
  int64_t* order;
};

void certify_and_select(const SelectArgs& args, int threads);

// Reads only the sizes, `confidence`, `candidates`, `k`, `parallel`, `entropy_bound` and `scale`,
// and writes only `unmask`.
void select_top(const SelectArgs& args, int threads);

}  // namespace lown
