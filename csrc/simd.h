// Vectors of LOWN_VECTOR_BYTES, in the compiler's portable vector notation.
//
// Everything here has internal linkage, and its users include no standard templates: a shared
// inline function built with AVX could be the copy that the linker keeps for the portable path.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace {

constexpr int kLanes = LOWN_VECTOR_BYTES / 4;
typedef float Floats __attribute__((vector_size(LOWN_VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(LOWN_VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(LOWN_VECTOR_BYTES)));
typedef uint64_t Longs __attribute__((vector_size(LOWN_VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(LOWN_VECTOR_BYTES / 2)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

inline Floats splat(float value) { return value - Floats{}; }

// Gives `b` where either is NaN, as x86's instruction does.
inline Floats larger(Floats a, Floats b) {
#if defined(__AVX512F__) && LOWN_VECTOR_BYTES == 64
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__) && LOWN_VECTOR_BYTES == 32
  return _mm256_max_ps(a, b);
#elif defined(__SSE2__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Returns a bit for each lane in which a comparison holds, with the first lane's lowest.
inline unsigned true_lanes(Ints comparison) {
#if defined(__AVX512DQ__) && LOWN_VECTOR_BYTES == 64
  return _mm512_movepi32_mask((__m512i)comparison);
#elif defined(__AVX2__) && LOWN_VECTOR_BYTES == 32
  return _mm256_movemask_ps((__m256)comparison);
#elif defined(__SSE2__)
  return _mm_movemask_ps((__m128)comparison);
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= comparison[lane] & 1u << lane;
  return bits;
#endif
}

// Returns the 64-bit product of each lane's low 32 bits and `factor`.
inline Longs multiply_low_halves(Longs vector, uint32_t factor) {
  const Longs factors = Longs{} + factor;
#if defined(__AVX512F__) && LOWN_VECTOR_BYTES == 64
  return (Longs)_mm512_maskz_mul_epu32(0xFF, (__m512i)vector, (__m512i)factors);
#elif defined(__AVX2__) && LOWN_VECTOR_BYTES == 32
  return (Longs)_mm256_mul_epu32((__m256i)vector, (__m256i)factors);
#elif defined(__SSE2__)
  return (Longs)_mm_mul_epu32((__m128i)vector, (__m128i)factors);
#else
  return (vector & 0xFFFFFFFF) * factors;
#endif
}

// Folding halves keeps the chain of dependent instructions short.
template <typename Combine>
inline float fold(Floats vector, Combine combine) {
  float lanes[kLanes];
  memcpy(lanes, &vector, sizeof lanes);
#pragma GCC unroll 4
  for (int width = kLanes / 2; width > 0; width /= 2) {
    for (int lane = 0; lane < width; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + width]);
  }
  return lanes[0];
}

inline Words widen(const void* source) {
#if defined(__AVX512F__) && LOWN_VECTOR_BYTES == 64
  return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_loadu_si256((const __m256i*)source));
#elif defined(__AVX2__) && LOWN_VECTOR_BYTES == 32
  return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)source));
#else
  Halves halves;
  memcpy(&halves, source, sizeof halves);
  return __builtin_convertvector(halves, Words);
#endif
}

inline void store(float* target, Floats vector) { memcpy(target, &vector, sizeof vector); }
inline void store(int32_t* target, Ints vector) { memcpy(target, &vector, sizeof vector); }

inline Floats load(const float* source) {
  Floats vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

inline Floats load(const BFloat16* source) { return (Floats)(widen(source) << 16); }

inline Floats load(const Float16* source) {
#if defined(__AVX512F__) && LOWN_VECTOR_BYTES == 64
  return _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_si256((const __m256i*)source));
#elif defined(__F16C__) && LOWN_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)source));
#else
  // Multiplying by 2^112 moves the exponent's bias, and normalises subnormals.
  const Words bits = widen(source), magnitude = bits & 0x7FFF;
  const Words scaled = (Words)((Floats)(magnitude << 13) * 0x1p112f);
  const Words not_finite = (Words)(magnitude >= 0x7C00) & 0x7F800000;
  return (Floats)(scaled | not_finite | (bits & 0x8000) << 16);
#endif
}

}  // namespace
