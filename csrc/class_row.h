#pragma once

#include "predict_row.h"

namespace lown {

// One row's best token in each class. `width`, the number of classes, is a power of two.
struct ClassBests {
  const int16_t* token_classes;
  const int32_t* listed;  // the tokens outside class 0, ascending
  int64_t num_listed;
  int width;
  float* noisy_logits;  // [width]; -inf where a class has no token that is allowed
  int32_t* tokens;      // [width]
};

// Fills in `bests`, and returns the row's top token, with no noise, and that token's score.
using ClassScan = Prediction(const Logits& row, const RowOptions& options, const Workspace& memory,
                             const ClassBests& bests);

// class_row.cpp defines one of these each time it is compiled.
namespace portable { ClassScan class_row; }
namespace avx2 { ClassScan class_row; }
namespace avx512 { ClassScan class_row; }

}  // namespace lown
