// All that differs between instruction sets. The compiler's flags choose one.
#pragma once

#include <bit>
#include <cstdint>

#if defined(__AVX512BW__)
#define EDGE_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define EDGE_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#define EDGE_NEON
#include <arm_neon.h>
#endif

namespace edge {

// kRows is how many rows' sums fit in the registers at once.
#if defined(EDGE_AVX512)
constexpr int kLanes = 16, kRows = 8;
#elif defined(EDGE_AVX2)
constexpr int kLanes = 8, kRows = 4;
#elif defined(EDGE_NEON)
constexpr int kLanes = 4, kRows = 8;
#else
constexpr int kLanes = 4, kRows = 4;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t>;
using Shorts = Vector<int16_t, 2 * kLanes>;

// Each set gives these:
//   fma(a, b, c)           a * b + c
//   from_half, to_half     float16's bits
//   widen_halves(h)        16 bits to 32
//   pair_products(w, x)    unsigned bytes times signed bytes, with neighbours summed in 16 bits
//   widen_pairs(s)         neighbours summed in 32 bits
// One with EDGE_DOT also gives dot(sums, w, x), which is the last two and an addition in one step.
// Arm's takes only signed bytes, so it reads each code as this much less than it is.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int kCodeOffset = 128;
#else
constexpr int kCodeOffset = 0;
#endif

#if defined(EDGE_AVX512)

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats from_half(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
inline Halves to_half(Floats f) { return Halves(_mm512_maskz_cvtps_ph(0xffff, f, _MM_FROUND_TO_NEAREST_INT)); }
inline Words widen_halves(Halves h) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h))); }
inline Shorts pair_products(Words w, Words x) { return Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(x))); }
inline Ints widen_pairs(Shorts s) { return Ints(_mm512_madd_epi16(__m512i(s), _mm512_set1_epi16(1))); }
#if defined(__AVX512VNNI__)
#define EDGE_DOT
constexpr const char* kInstructions = "AVX-512 VNNI";
inline Ints dot(Ints sums, Words w, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
}
#else
constexpr const char* kInstructions = "AVX-512";
#endif

#elif defined(EDGE_AVX2)

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats from_half(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
inline Halves to_half(Floats f) { return Halves(_mm256_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT)); }
inline Words widen_halves(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
inline Shorts pair_products(Words w, Words x) { return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x))); }
inline Ints widen_pairs(Shorts s) { return Ints(_mm256_madd_epi16(__m256i(s), _mm256_set1_epi16(1))); }
#if defined(__AVXVNNI__)
#define EDGE_DOT
constexpr const char* kInstructions = "AVX-VNNI";
inline Ints dot(Ints sums, Words w, Words x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(w), __m256i(x)));
}
#else
constexpr const char* kInstructions = "AVX2";
#endif

#else

inline Words widen_halves(Halves h) { return __builtin_convertvector(h, Words); }
inline Shorts pair_products(Words w, Words x) {
  return Shorts(w & 0x00ff00ff) * (Shorts(x << 8) >> 8) + Shorts(w >> 8 & 0x00ff00ff) * (Shorts(x) >> 8);
}
inline Ints widen_pairs(Shorts s) { return (Ints(Words(s) << 16) >> 16) + (Ints(s) >> 16); }

#if defined(EDGE_NEON)
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats from_half(Halves h) { return vcvt_f32_f16(float16x4_t(h)); }
inline Halves to_half(Floats f) { return Halves(vcvt_f16_f32(f)); }
#else
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats from_half(Halves h) {
  Words bits = widen_halves(h), size = (bits & 0x7fff) << 13;
  Words finite = Words(Floats(size) * 0x1p112f);
  return Floats((size >= 0x7c00 << 13 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}
inline Halves to_half(Floats f) {
  Words size = Words(f) & 0x7fffffff;
  Words subnormal = Words(Floats(size) + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Words beyond = 0x7c00 | (Words(size > 0x7f800000) & 0x200);
  Words bits = size >= 143 << 23 ? beyond : size < 113 << 23 ? subnormal : normal;
  return __builtin_convertvector(bits | (Words(f) >> 16 & 0x8000), Halves);
}
#endif

#if defined(__ARM_FEATURE_DOTPROD)
#define EDGE_DOT
constexpr const char* kInstructions = "NEON dotprod";
inline Ints dot(Ints sums, Words w, Words x) { return vdotq_s32(sums, int8x16_t(w ^ 0x80808080), int8x16_t(x)); }
#else
constexpr const char* kInstructions = "portable";
#endif

#endif

}  // namespace edge
