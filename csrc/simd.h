// Eight floats at a time, in the vector extensions of GCC and Clang.
#pragma once

#include <array>
#include <cstring>

#ifdef __AVX__
#include <immintrin.h>
#endif

#include "adam.h"

namespace dsx::simd {

constexpr int kLanes = 8;
typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Mask __attribute__((vector_size(32)));
typedef uint64_t Longs __attribute__((vector_size(32)));
typedef uint16_t Shorts __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(32)));

template <typename Vector>
inline Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// `store` returns the values as rounded.
inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats store(float* to, Floats values) {
  std::memcpy(to, &values, sizeof values);
  return values;
}

#if defined(__AVX2__) && defined(__F16C__)
inline Words widen(const void* from) { return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from)); }
inline Shorts narrow(Words words) {
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words), _mm256_extracti128_si256((__m256i)words, 1));
}
inline Doubles low_half(Floats values) { return _mm256_cvtps_pd(_mm256_castps256_ps128(values)); }
inline Doubles high_half(Floats values) { return _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)); }

inline Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline Floats store(Half* to, Floats values) {
  const __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
  return _mm256_cvtph_ps(halves);
}
#else
inline Words widen(const void* from) { return __builtin_convertvector(read<Shorts>(from), Words); }
inline Shorts narrow(Words words) { return __builtin_convertvector(words, Shorts); }
inline Doubles low_half(Floats v) { return Doubles{v[0], v[1], v[2], v[3]}; }
inline Doubles high_half(Floats v) { return Doubles{v[4], v[5], v[6], v[7]}; }

inline Floats load(const Half* from) {
  Floats values{};
  for (int i = 0; i < kLanes; ++i) values[i] = static_cast<float>(from[i]);
  return values;
}
inline Floats store(Half* to, Floats values) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<Half>(values[i]);
  return load(to);
}
#endif

inline Floats load(const BFloat16* from) { return (Floats)(widen(from) << 16); }
inline Floats store(BFloat16* to, Floats values) {
  const Words bits = (Words)values;
  const Words nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  const Words rounded = values == values ? nearest_even : Words{} + 0x7FC0;
  const Shorts shorts = narrow(rounded);
  std::memcpy(static_cast<void*>(to), &shorts, sizeof shorts);
  return (Floats)(rounded << 16);
}

// Two vectors' worth of elements, in any order.
template <typename T>
inline std::array<Floats, 2> load_unordered(const T* from) {
  return {load(from), load(from + kLanes)};
}
inline std::array<Floats, 2> load_unordered(const BFloat16* from) {
  const Words pairs = read<Words>(from);
  return {(Floats)(pairs << 16), (Floats)(pairs & 0xFFFF0000)};
}

template <typename T>
inline Floats rounded(Floats values) {
  T stored[kLanes];
  return store(stored, values);
}

inline bool any(Mask mask) {
  const auto words = (Longs)mask;
  return words[0] | words[1] | words[2] | words[3];
}

struct VectorMath {
  static Floats multiply(Floats a, float b) { return a * b; }
#ifdef __FMA__
  static Floats root(Floats a) { return _mm256_sqrt_ps(a); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#else
  static Floats root(Floats a) {
    for (int i = 0; i < kLanes; ++i) a[i] = ScalarMath::root(a[i]);
    return a;
  }
  static Floats multiply_add(Floats a, Floats b, Floats c) {
    for (int i = 0; i < kLanes; ++i) a[i] = ScalarMath::multiply_add(a[i], b[i], c[i]);
    return a;
  }
#endif
};

// Sums run in double, where no square of a float overflows or vanishes.
class Sum {
 public:
  void add(Floats values) {
    low_ += low_half(values);
    high_ += high_half(values);
  }
  void add_squares(Floats values) {
    low_ = plus_square(low_, low_half(values));
    high_ = plus_square(high_, high_half(values));
  }
  double total() const {
    const Doubles both = low_ + high_;
    return both[0] + both[1] + both[2] + both[3];
  }

 private:
  // The square is exact, so fusing changes nothing.
  static Doubles plus_square(Doubles sum, Doubles values) {
#ifdef __FMA__
    return _mm256_fmadd_pd(values, values, sum);
#else
    return sum + values * values;
#endif
  }

  Doubles low_{}, high_{};
};

}  // namespace dsx::simd
