// Finds the best token of each class in each row of logits, and then the path of each response.
#include "constrained.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "predict.h"
#include "simd.h"
#include "viterbi.h"

namespace lown {
namespace {

constexpr int64_t kNone = -1;

template <typename T>
float read_as_float(const void* data, int64_t index) {
  const T lanes[kLanes] = {static_cast<const T*>(data)[index]};
  return load(lanes)[0];
}

float logit_of(const Logits& row, int64_t token) {
  switch (row.dtype) {
    case DType::kBFloat16: return read_as_float<BFloat16>(row.data, token * row.stride);
    case DType::kFloat16: return read_as_float<Float16>(row.data, token * row.stride);
    default: return read_as_float<float>(row.data, token * row.stride);
  }
}

class Search {
 public:
  Search(const ConstrainedArgs& args, RowScans scans)
      : args_(args), scans_(scans), costs_(args.rows * args.width), best_tokens_(costs_.size()),
        cell_rows_(args.batch * args.length, kNone), listed_(args.count) {
    for (int64_t index = 0; index < args.count; ++index) {
      const int16_t* classes = args.token_classes + index * args.vocab;
      for (int32_t token = 0; token < args.vocab; ++token) {
        if (classes[token] != 0) listed_[index].push_back(token);
      }
    }
    for (int64_t row = 0; row < args.rows; ++row) {
      if (is_on_a_path(args.cells[row])) cell_rows_[args.cells[row]] = row;
    }
  }

  // Leaves the row's top token and its score in the outputs, for `find_path` to replace.
  void scan_row(int64_t row, const Workspace& memory) {
    const int64_t cell = args_.cells[row];
    Prediction top;
    if (is_on_a_path(cell)) {
      float* costs = &costs_[row * args_.width];
      const int64_t owner = cell / args_.length;
      const auto& listed = listed_[args_.indices[owner]];
      const ClassBests bests{token_classes(owner), listed.data(), int64_t(listed.size()),
                             int(args_.width), costs, &best_tokens_[row * args_.width]};
      top = scans_.by_class(logit_row(row), row_options(row), memory, bests);
      const float row_best = *std::max_element(costs, costs + args_.width);
      std::transform(costs, costs + args_.width, costs, [&](float best) {
        return best == -INFINITY ? INFINITY : best == row_best ? 0.0f : row_best - best;
      });
    } else {
      top = scans_.plain(logit_row(row), row_options(row), memory);
    }
    args_.tokens[row] = top.token;
    args_.scores[row] = top.confidence;
    args_.states[row] = 0;
  }

  void find_path(int64_t owner) {
    if (!has_automaton(owner)) return;
    const int64_t* response = args_.response + owner * args_.length;
    const int64_t* rows = &cell_rows_[owner * args_.length];
    const int64_t max_tokens = std::max<int64_t>(args_.max_tokens[owner], 0);
    // The last masks with no logits are left out: a state's distance says whether they suffice.
    int64_t end = std::min(args_.length, max_tokens);
    while (end > 0 && response[end - 1] == args_.mask_id && rows[end - 1] == kNone) --end;

    const auto path = best_path(owner, end, max_tokens - end);
    for (int64_t position = 0; position < end; ++position) {
      const int64_t row = rows[position];
      if (row == kNone) continue;
      if (path.empty()) {
        args_.tokens[row] = 0;
        args_.scores[row] = NAN;
        continue;
      }
      if (response[position] == args_.mask_id) {
        const Logits logits = logit_row(row);
        const int64_t token = path[position].token;
        args_.scores[row] += logit_of(logits, token) - logit_of(logits, args_.tokens[row]);
        args_.tokens[row] = token;
      } else {
        args_.scores[row] = 0;
        args_.tokens[row] = response[position];
      }
      args_.states[row] = path[position].state;
    }
  }

 private:
  std::vector<PathStep> best_path(int64_t owner, int64_t end, int64_t room) const {
    const int64_t width = args_.width, index = args_.indices[owner];
    // With no logits, any token of any class would do. A written position allows one class, whose
    // costs are a window on `one_allowed`.
    const std::vector<float> all_allowed(width, 0.0f);
    std::vector<float> one_allowed(2 * width, INFINITY);
    one_allowed[width] = 0;
    std::vector<int32_t> any_tokens(width);
    std::iota(any_tokens.begin(), any_tokens.end(), 0);

    std::vector<Choices> positions;
    for (int64_t cell = owner * args_.length; cell < owner * args_.length + end; ++cell) {
      const int64_t written = args_.response[cell], row = cell_rows_[cell];
      if (written != args_.mask_id) {
        if (written < 0 || written >= args_.vocab) return {};
        const int written_class = token_classes(owner)[written] & (width - 1);
        positions.push_back({&one_allowed[width - written_class], any_tokens.data()});
      } else if (row == kNone) {
        positions.push_back({all_allowed.data(), any_tokens.data()});
      } else {
        positions.push_back({&costs_[row * width], &best_tokens_[row * width]});
      }
    }
    const AutomatonView automaton{
        int(width), args_.distances + index * width, args_.edge_offsets + index * (width + 1),
        args_.edges + args_.num_edges, args_.edges + 2 * args_.num_edges, args_.num_edges};
    return viterbi(automaton, positions, args_.start[owner], room);
  }

  bool has_automaton(int64_t owner) const {
    return args_.indices[owner] >= 0 && args_.indices[owner] < args_.count;
  }

  bool is_on_a_path(int64_t cell) const {
    if (cell < 0 || cell >= args_.batch * args_.length) return false;
    const int64_t owner = cell / args_.length;
    return has_automaton(owner) && cell % args_.length < args_.max_tokens[owner];
  }

  const int16_t* token_classes(int64_t owner) const {
    return args_.token_classes + args_.indices[owner] * args_.vocab;
  }

  Logits logit_row(int64_t row) const {
    const Matrix& logits = args_.logits;
    const int64_t item_bytes = logits.dtype == DType::kFloat32 ? 4 : 2;
    Logits view{};
    view.data = static_cast<const char*>(logits.data) + row * logits.row_stride * item_bytes;
    view.dtype = logits.dtype;
    view.stride = logits.column_stride;
    view.count = args_.vocab;
    view.banned = args_.banned.data();
    view.banned_count = args_.banned.size();
    return view;
  }

  RowOptions row_options(int64_t row) const {
    RowOptions options{};
    options.top_p = 1;
    options.confidence = true;
    options.score = Score::kProbability;
    if (args_.temperature != nullptr) {
      options.temperature = args_.temperature[row];
      options.seed = args_.seed[row];
      options.offset = args_.offset[row];
    }
    return options;
  }

  const ConstrainedArgs& args_;
  const RowScans scans_;
  std::vector<float> costs_;          // [rows, width]
  std::vector<int32_t> best_tokens_;  // [rows, width]
  std::vector<int64_t> cell_rows_;    // [batch, length]: each cell's row of logits, or kNone
  std::vector<std::vector<int32_t>> listed_;  // for each automaton, as in ClassBests
};

}  // namespace

void predict_constrained(ConstrainedArgs args, const std::string& instruction_set, int threads) {
  tidy_bans(args.banned, args.vocab);
  Search search(args, find_scans(instruction_set));
  if (args.rows * args.vocab < kLogitsWorthThreads) threads = 1;
  parallel_ranges(args.rows, threads, [&](int64_t begin, int64_t end) {
    std::vector<float> maxima(count_maxima(args.vocab));
    const Workspace memory{maxima.data(), nullptr, nullptr, nullptr};
    for (int64_t row = begin; row < end; ++row) search.scan_row(row, memory);
  });
  // A search is short beside a scan.
  for (int64_t owner = 0; owner < args.batch; ++owner) search.find_path(owner);
}

}  // namespace lown
