// The intrinsics that isa.h uses, in exact scalar code, as Intel's guide defines them.
// With this in place of the compiler's header, any x86 machine can run the kernels of every x86 instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));

namespace emulated {

template <class T, int Bytes>
struct Lanes {
  typedef T type __attribute__((vector_size(Bytes)));
};

// A vector's bits, as lanes of another type.
template <class T, class V>
auto as(V vector) {
  return typename Lanes<T, sizeof(V)>::type(vector);
}

template <class T, int Bytes>
auto each_lane(auto value_of) {
  typename Lanes<T, Bytes>::type lanes;
  for (int i = 0; i < static_cast<int>(Bytes / sizeof(T)); ++i) lanes[i] = static_cast<T>(value_of(i));
  return lanes;
}

// The sum of `Count` neighbouring products.
template <int Count>
int products(auto a, auto b, int lane) {
  int sum = 0;
  for (int i = lane * Count; i < (lane + 1) * Count; ++i) sum += a[i] * b[i];
  return sum;
}

auto fmadd(auto a, auto b, auto c) {
  return each_lane<float, sizeof a>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
auto cvtph(auto a) {
  return each_lane<float, 2 * sizeof a>([&](int i) { return as<_Float16>(a)[i]; });
}
auto cvtps(auto a) {
  return each_lane<_Float16, sizeof a / 2>([&](int i) { return a[i]; });
}
auto cvtepu16(auto a) {
  return each_lane<uint32_t, 2 * sizeof a>([&](int i) { return as<uint16_t>(a)[i]; });
}
auto maddubs(auto a, auto b) {
  return each_lane<int16_t, sizeof a>(
      [&](int i) { return std::clamp(products<2>(as<uint8_t>(a), as<int8_t>(b), i), INT16_MIN, INT16_MAX); });
}
auto madd(auto a, auto b) {
  return each_lane<int32_t, sizeof a>([&](int i) { return products<2>(as<int16_t>(a), as<int16_t>(b), i); });
}
auto dpbusd(auto sums, auto a, auto b) {
  return each_lane<int32_t, sizeof a>(
      [&](int i) { return as<int32_t>(sums)[i] + products<4>(as<uint8_t>(a), as<int8_t>(b), i); });
}

}  // namespace emulated

#define _mm256_fmadd_ps emulated::fmadd
#define _mm256_cvtph_ps emulated::cvtph
#define _mm256_cvtps_ph(a, to_nearest) emulated::cvtps(a)
#define _mm256_cvtepu16_epi32 emulated::cvtepu16
#define _mm256_maddubs_epi16 emulated::maddubs
#define _mm256_madd_epi16 emulated::madd
#define _mm256_set1_epi16(value) emulated::each_lane<int16_t, 32>([](int) { return value; })
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd

#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_maskz_cvtph_ps(all_lanes, a) emulated::cvtph(a)
#define _mm512_maskz_cvtps_ph(all_lanes, a, to_nearest) emulated::cvtps(a)
#define _mm512_maskz_cvtepu16_epi32(all_lanes, a) emulated::cvtepu16(a)
#define _mm512_maddubs_epi16 emulated::maddubs
#define _mm512_madd_epi16 emulated::madd
#define _mm512_set1_epi16(value) emulated::each_lane<int16_t, 64>([](int) { return value; })
#define _mm512_dpbusd_epi32 emulated::dpbusd
