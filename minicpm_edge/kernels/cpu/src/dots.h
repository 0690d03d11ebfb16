// The integer dot products that packed weights and quantized attention are made of.
//
// A quad is four neighbouring bytes, which one lane multiplies with another quad. `w` is unsigned and `x` is signed.
// A CPU with no dot product instruction adds the products of codes 0, 1, 4 and 5 of each eight in 16 bits, and likewise
// those of the other four. So among each such four of `x`, the codes of one sign must sum to at most 128.
#pragma once

#include "simd.h"

namespace edge {

// The limit of 128, less the half step that rounding may add to each of the four codes.
constexpr float kSteps = 126;

inline Words in_every_lane(const void* quad) { return Words{} + read<uint32_t>(quad); }

template <int Bits>
struct Dots {
#if defined(EDGE_DOT)
  Ints sums = {};
  void add(Words w, Words x) { sums = dot(sums, w, x); }
  void add(Words w, Words x, Words other_w, Words other_x) { sums = dot(dot(sums, w, x), other_w, other_x); }
  Ints total() const { return sums; }
#else
  // A whole group of 4-bit codes sums to at most 8 * 15 * 128, which fits 16 bits.
  std::conditional_t<Bits == 4, Shorts, Ints> sums = {};
  void add(Shorts products) {
    if constexpr (Bits == 4) sums += products;
    if constexpr (Bits == 8) sums += widen_pairs(products);
  }
  void add(Words w, Words x) { add(pair_products(w, x)); }
  void add(Words w, Words x, Words other_w, Words other_x) {
    add(pair_products(w, x) + pair_products(other_w, other_x));
  }
  Ints total() const {
    if constexpr (Bits == 4) return widen_pairs(sums);
    if constexpr (Bits == 8) return sums;
  }
#endif
};

}  // namespace edge
