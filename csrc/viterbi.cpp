#include "viterbi.h"

#include <algorithm>
#include <limits>

namespace lown {
namespace {

constexpr float kUnreachable = std::numeric_limits<float>::infinity();

// Calls visit(class, target) for each edge that leaves the state.
template <typename Visit>
void for_each_edge(const AutomatonView& automaton, int state, const Visit& visit) {
  const int64_t first = std::max<int64_t>(automaton.edge_offsets[state], 0);
  const int64_t stop = std::min(automaton.edge_offsets[state + 1], automaton.num_edges);
  const int mask = automaton.width - 1;
  for (int64_t edge = first; edge < stop; ++edge) {
    visit(automaton.edge_classes[edge] & mask, automaton.edge_targets[edge] & mask);
  }
}

}  // namespace

std::vector<PathStep> viterbi(const AutomatonView& automaton, const std::vector<Choices>& positions,
                              int64_t start, int64_t room) {
  const int64_t length = positions.size(), width = automaton.width;
  if (start < 0 || start >= width) return {};

  // Backwards: the least cost of finishing from each state, at each position.
  std::vector<float> to_go((length + 1) * width, kUnreachable);
  for (int state = 0; state < width; ++state) {
    if (automaton.distances[state] <= room) to_go[length * width + state] = 0;
  }
  for (int64_t position = length - 1; position >= 0; --position) {
    const float* costs = positions[position].costs;
    const float* cost_after = &to_go[(position + 1) * width];
    for (int state = 0; state < width; ++state) {
      float least = kUnreachable;
      for_each_edge(automaton, state, [&](int token_class, int target) {
        least = std::min(least, costs[token_class] + cost_after[target]);
      });
      to_go[position * width + state] = least;
    }
  }
  if (to_go[start] == kUnreachable) return {};

  // Forwards: from the start, take the edge with that cost, and the lowest token among equals.
  std::vector<PathStep> path;
  int state = int(start);
  for (int64_t position = 0; position < length; ++position) {
    const Choices& choices = positions[position];
    const float least = to_go[position * width + state];
    const float* cost_after = &to_go[(position + 1) * width];
    PathStep step{state, std::numeric_limits<int32_t>::max()};
    for_each_edge(automaton, step.state, [&](int token_class, int target) {
      const bool is_best = choices.costs[token_class] + cost_after[target] == least;
      if (is_best && choices.tokens[token_class] < step.token) {
        step.token = choices.tokens[token_class];
        state = target;
      }
    });
    path.push_back(step);
  }
  return path;
}

}  // namespace lown
