// The cheapest path of one response through its automaton. See reference/constrained.py.
#pragma once

#include <cstdint>
#include <vector>

namespace lown {

// One automaton of an AutomatonBatch. `width` is a power of two.
struct AutomatonView {
  int width;
  const int16_t* distances;     // [width]
  const int64_t* edge_offsets;  // [width + 1]
  const int16_t* edge_classes;  // [num_edges], shared by the batch's automata
  const int16_t* edge_targets;
  int64_t num_edges;
};

// What a position offers in each class: its best token, and that token's cost.
struct Choices {
  const float* costs;
  const int32_t* tokens;
};

struct PathStep {
  int32_t state;  // before the token
  int32_t token;
};

// Returns a step for each position, or none if there is no path. After the last position, the
// answer may take `room` more tokens.
std::vector<PathStep> viterbi(const AutomatonView& automaton, const std::vector<Choices>& positions,
                              int64_t start, int64_t room);

}  // namespace lown
