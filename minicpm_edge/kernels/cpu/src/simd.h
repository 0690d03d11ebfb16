// Loads, stores, reductions and functions of vectors, the same for every instruction set.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "isa.h"

namespace edge {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Format { f32, f16, bf16 };
enum class Half : uint16_t {};
enum class Bfloat : uint16_t {};

constexpr int size_of(Format format) { return format == Format::f32 ? 4 : 2; }
constexpr int ceil_div(int count, int step) { return (count + step - 1) / step; }

// Calls `use` with a value of the format's type.
template <class Use>
void with_type(Format format, Use use) {
  format == Format::f32 ? use(float{}) : format == Format::f16 ? use(Half{}) : use(Bfloat{});
}

// Calls `use` with the one of `Values` that equals `value`, as a constant.
template <int... Values, class Use>
void with_constant(int value, Use use) {
  (void)((value == Values && (use(std::integral_constant<int, Values>{}), true)) || ...);
}

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats splat(float value) { return value - Floats{}; }

inline Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats load(const Half* from) { return from_half(read<Halves>(from)); }
inline Floats load(const Bfloat* from) { return Floats(widen_halves(read<Halves>(from)) << 16); }
inline void store(float* to, Floats values) { write(to, values); }

// These two touch only the first `count` values, where that is less than a vector.
template <class T>
Floats load(const T* from, int count, float rest = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  T some[kLanes] = {};
  std::copy_n(from, count, some);
  return lane_numbers() < count ? load(some) : splat(rest);
}

template <class T>
void store(T* to, Floats values, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, values);
  T all[kLanes];
  store(all, values);
  std::copy_n(all, count, to);
}

template <class V, class Join>
auto reduce(V values, Join join) {
  using T = std::remove_reference_t<decltype(values[0])>;
  constexpr int half = sizeof(V) / sizeof(T) / 2;
  if constexpr (half == 1) {
    return join(values[0], values[1]);
  } else {
    struct Both {
      Vector<T, half> low, high;
    };
    auto [low, high] = read<Both>(&values);
    return reduce(join(low, high), join);
  }
}

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
inline auto sum_of(auto values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}
inline auto max_of(auto values) { return reduce(values, larger); }

// Adding this leaves the nearest whole number in the low bits of a float.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// It is 0 below -80 and level above 80, which keeps subnormal numbers, and their cost, out of what follows.
inline Floats exp(Floats x) {
  Floats bounded = x > 80 ? splat(80) : x < -81 ? splat(-81) : x;
  Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder)), twos = shifted - kRounder;
  Floats rest = fma(twos, splat(-kLn2Low), fma(twos, splat(-kLn2High), bounded)), series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return x < -80 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// For x up to 0, and 0 below -60. It is right to three digits, in half the time.
inline Floats rough_exp(Floats x) {
  Floats shifted = fma(x, splat(1.44269504f), splat(kRounder + 127));
  Floats rest = fma(shifted - (kRounder + 127), splat(-kLn2High - kLn2Low), x), series = splat(1.f / 6);
  for (float term : {0.505f, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return x < -60 ? Floats{} : series * Floats(Words(shifted) << 23);
}

// Of positive, normal numbers.
inline Floats log(Floats x) {
  Ints twos = (Ints(x) - std::bit_cast<int32_t>(0.70710678f)) >> 23;
  Floats near_one = Floats(Words(x) - (Words(twos) << 23));
  Floats ratio = (near_one - 1) / (near_one + 1), square = ratio * ratio, series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, square, splat(term));
  return fma(__builtin_convertvector(twos, Floats), splat(kLn2High + kLn2Low), series * ratio);
}

inline float dot_product(const float* a, const float* b, int count) {
  Floats sums = {};
  for (int i = 0; i < count; i += kLanes) sums = fma(load(a + i, count - i), load(b + i, count - i), sums);
  return sum_of(sums);
}

}  // namespace edge
