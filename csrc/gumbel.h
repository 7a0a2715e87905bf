// The noise of lown_kernels/reference/noise.py. Internal linkage: see simd.h.
#pragma once

#include <cstdint>

namespace {

struct RandomWords { uint32_t word[4]; };

// Philox4x32-10 (Salmon et al., 2011). One call serves four consecutive tokens.
inline RandomWords philox(uint64_t seed, uint64_t offset, uint32_t token_group) {
  uint32_t c0 = token_group, c1 = 0, c2 = uint32_t(offset), c3 = uint32_t(offset >> 32);
  uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t p0 = uint64_t{0xD2511F53} * c0, p1 = uint64_t{0xCD9E8D57} * c2;
    c0 = uint32_t(p1 >> 32) ^ c1 ^ k0;
    c2 = uint32_t(p0 >> 32) ^ c3 ^ k1;
    c1 = uint32_t(p1);
    c3 = uint32_t(p0);
    k0 += 0x9E3779B9;
    k1 += 0xBB67AE85;
  }
  return {{c0, c1, c2, c3}};
}

inline float gumbel(uint32_t word) {
  return -__builtin_logf(-__builtin_logf((float(word >> 9) + 0.5f) * 0x1p-23f));
}

// A bound on gumbel(word) that needs no logarithm: -log(-log u) <= -log(1 - u).
inline float gumbel_ceiling(uint32_t word) { return 0.7f * float(__builtin_clz(~word | 256) + 1); }

constexpr float kLargestGumbel = 17.0f;

}  // namespace
