#pragma once

#include "strided.h"

namespace lown {

struct SelectArgs {
  int64_t batch, length;
  Matrix text, anchor, confidence, response, candidates;
  PerRow<int64_t> k, fresh, whole_prefix, disagreement_first, also_top, repeatable_token;
  PerRow<float> accept_factor, accept_threshold;  // 0 is off
  // Contiguous outputs. `order` is null unless it was asked for.
  bool* unmask;
  bool* needs_full;
  int32_t* certified;
  int64_t* order;
};

void certify_and_select(const SelectArgs& args, int threads);

// Reads only the sizes, `confidence`, `candidates` and `k`, and writes only `unmask`.
void select_top(const SelectArgs& args, int threads);

}  // namespace lown
