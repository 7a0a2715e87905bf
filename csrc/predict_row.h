#pragma once

#include "strided.h"

namespace lown {

// In the order of SCORES in lown_kernels/scores.py.
enum class Score { kProbability, kMargin, kLogMargin, kEntropy };

// A row is read in blocks of this many logits, which fit in the first-level cache.
constexpr int kBlock = 1024;
constexpr int kMostLanes = 16;

// A row of logits, or a shortlist that was drawn from one.
struct Logits {
  const void* data;
  DType dtype;
  int64_t stride, count;
  const int64_t* banned;  // ascending, and below `count`
  int64_t banned_count;
  const int32_t* tokens;  // ascending. Null if each logit's token is its place
};

struct RowOptions {
  float temperature;
  uint64_t seed, offset;
  int64_t top_k;
  float top_p;
  bool confidence, tempered;
  Score score;
};

constexpr int64_t count_maxima(int64_t vocab) { return (vocab / kBlock + 1) * kMostLanes; }

// Memory that a thread uses again for each row.
struct Workspace {
  float* maxima;  // count_maxima(vocab) of them
  // With top_k or top_p, each of these holds the vocabulary and kMostLanes more.
  float* kept_logits;
  int32_t* kept_tokens;
  float* scratch;
};

struct Prediction {
  int64_t token, argmax;
  float confidence;
};

using RowScan = Prediction(const Logits& row, const RowOptions& options, const Workspace& memory);

// predict_row.cpp defines one of these each time it is compiled.
namespace portable { RowScan predict_row; }
namespace avx2 { RowScan predict_row; }
namespace avx512 { RowScan predict_row; }

}  // namespace lown
