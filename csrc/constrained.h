#pragma once

#include <string>
#include <vector>

#include "strided.h"

namespace lown {

// The arguments of `predict_constrained` in reference/constrained.py. All but the logits are
// contiguous.
struct ConstrainedArgs {
  Matrix logits;
  int64_t rows, vocab;
  const int64_t* cells;
  std::vector<int64_t> banned;
  const float* temperature;  // null for no noise
  const int64_t *seed, *offset;

  const int64_t *response, *max_tokens, *start;
  int64_t batch, length, mask_id;

  const int64_t *indices, *edge_offsets;
  const int16_t *token_classes, *distances, *edges;
  int64_t count, width, num_edges;

  int64_t *tokens, *states;
  float* scores;
};

void predict_constrained(ConstrainedArgs args, const std::string& instruction_set, int threads);

}  // namespace lown
