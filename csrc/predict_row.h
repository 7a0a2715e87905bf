#pragma once

#include "strided.h"

namespace lown {

// In the order of SCORES in lown_kernels/scores.py.
enum class Score { kProbability, kMargin, kLogMargin, kEntropy };

struct LogitRow {
  const void* data;
  DType dtype;
  int64_t stride, vocab;
  const int64_t* banned;  // ascending, inside the vocabulary
  int64_t banned_count;
  float temperature;
  uint64_t seed, offset;
  bool confidence;
  Score score;
};

struct Prediction {
  int64_t token;
  float confidence;
};

// predict_row.cpp defines one of these each time it is compiled.
namespace portable { Prediction predict_row(const LogitRow& row); }
namespace avx2 { Prediction predict_row(const LogitRow& row); }
namespace avx512 { Prediction predict_row(const LogitRow& row); }

}  // namespace lown
