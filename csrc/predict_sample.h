// The Gumbel-max sample of one row. Internal linkage: see simd.h.
//
// The result is that of adding noise to every logit. But random words are drawn only where the
// largest noise could win, and logarithms are taken only of the few words that are large enough.
#pragma once

#include "gumbel.h"
#include "predict_blocks.h"

namespace lown {
namespace {

struct Choice {
  int64_t token;
  float logit;
};

// gumbel.h's `philox` for the tokens of one step. Each group of four tokens has a 64-bit lane,
// whose upper half is ignored.
class StepWords {
 public:
  StepWords(uint64_t seed, uint64_t offset, int64_t first_token) {
    Longs groups = {};
    for (int lane = 0; lane < kGroups; ++lane) groups[lane] = lane;
    groups += uint64_t(first_token) / 4;
    for (auto& c : words_) {
      c[0] = groups;
      c[1] = Longs{};
      c[2] = Longs{} + offset;
      c[3] = Longs{} + (offset >> 32);
      groups += kGroups;
    }
    uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
      for (auto& c : words_) {
        const Longs p0 = multiply_low_halves(c[0], 0xD2511F53);
        const Longs p1 = multiply_low_halves(c[2], 0xCD9E8D57);
        c[0] = (p1 >> 32) ^ (c[1] ^ k0);
        c[2] = (p0 >> 32) ^ (c[3] ^ k1);
        c[1] = p1;
        c[3] = p0;
      }
      k0 += 0x9E3779B9;
      k1 += 0xBB67AE85;
    }
  }

  uint32_t operator[](int at) const { return words_[at / 4 / kGroups][at % 4][at / 4 % kGroups]; }

  bool reach(uint32_t least) const {
    Words most = {};
    for (const auto& vectors : words_) {
      for (const Longs vector : vectors) most = most > (Words)vector ? most : (Words)vector;
    }
    return true_lanes((Words)((Longs)most & 0xFFFFFFFF) >= least) != 0;
  }

 private:
  static constexpr int kGroups = kLanes / 2, kVectors = kStep / 4 / kGroups;
  Longs words_[kVectors][4];
};

// The token with the largest noisy logit so far.
class Leader {
 public:
  Choice choice{0, kLowest};

  Leader(const RowOptions& options, float floor) : options_(options), floor_(floor) {}

  void offer(int64_t token, float logit, uint32_t word) {
    if (!(logit >= floor_ && logit + options_.temperature * gumbel_ceiling(word) >= noisy_)) return;
    const float noisy = logit + options_.temperature * gumbel(word);
    if (noisy > noisy_ || (noisy == noisy_ && token < choice.token)) {
      noisy_ = noisy;
      choice = {token, logit};
    }
  }

  void offer(int64_t token, float logit) {
    const RandomWords random = philox(options_.seed, options_.offset, uint32_t(token / 4));
    offer(token, logit, random.word[token % 4]);
  }

  // No token with a smaller logit can win.
  float least_logit() const {
    return __builtin_fmaxf(floor_, to_reach() - options_.temperature * kLargestGumbel);
  }

  // No token with a smaller word, and at most this logit, can win. See `gumbel_ceiling`.
  uint32_t least_word(float logit) const {
    const float least_noise = (to_reach() - logit) / options_.temperature - 0.01f;
    const double word = (1.0 - __builtin_expf(-least_noise)) * 0x1p32 - 512;
    return word > 0 ? uint32_t(word) : 0;
  }

 private:
  // A sum that is a little below the leader's may round to it.
  float to_reach() const { return noisy_ - __builtin_fabsf(noisy_) * 0x1p-21f; }

  const RowOptions options_;
  const float floor_;
  float noisy_ = kLowest;
};

// Samples among the logits from `floor` up. `top` is the largest, which is the likeliest to win.
inline Choice sample(const Logits& logits, float floor, Choice top, const RowOptions& options,
                     const float* maxima) {
  Leader leader(options, floor);
  leader.offer(top.token, top.logit);
  BlockReader reader(logits);
  for (int64_t start = 0; start < logits.count; start += kBlock) {
    const float least_logit = leader.least_logit();
    if (!block_reaches(maxima, start, least_logit)) continue;
    const Block block = reader.read(start);
    if (logits.tokens != nullptr) {  // a shortlist's tokens are not consecutive
      for (int at = 0; at < block.count && start + at < logits.count; ++at) {
        const float logit = block.logits[at];
        if (logit >= least_logit) leader.offer(logits.tokens[start + at], logit);
      }
      continue;
    }

    const uint32_t least_word = leader.least_word(largest_lane(maxima_of_block(maxima, start)));
    for (int at = 0; at < block.count; at += kStep) {
      const float* step = block.logits + at;
      Floats step_maxima = splat(kLowest);
      for (int i = 0; i < kStep; i += kLanes) step_maxima = larger(load(step + i), step_maxima);
      if (true_lanes(step_maxima >= least_logit) == 0) continue;
      const StepWords words(options.seed, options.offset, start + at);
      if (!words.reach(least_word)) continue;
      for (int i = 0; i < kStep; ++i) {
        if (words[i] >= least_word) leader.offer(start + at + i, step[i], words[i]);
      }
    }
  }
  return leader.choice;
}

}  // namespace
}  // namespace lown
