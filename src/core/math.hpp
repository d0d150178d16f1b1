// Small arithmetic that host and device code share.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define RAGTILE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RAGTILE_HOST_DEVICE inline
#endif

namespace ragtile {

// Rounds up without forming `value + divisor`, which would overflow at the row limit.
template <class Integer>
RAGTILE_HOST_DEVICE constexpr Integer ceil_div(Integer value, int divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class Integer>
RAGTILE_HOST_DEVICE constexpr Integer round_up(Integer value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Unlike std::min and std::max these take values, so device code can pass them constants.
// Each returns `b` when `a` is NaN.
template <class Number>
RAGTILE_HOST_DEVICE constexpr Number min(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
RAGTILE_HOST_DEVICE constexpr Number max(Number a, Number b) {
  return a > b ? a : b;
}

#ifdef __CUDA_ARCH__
RAGTILE_HOST_DEVICE float min(float a, float b) { return fminf(a, b); }  // one instruction, not two
#endif

RAGTILE_HOST_DEVICE int floor_log2(int positive) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(positive);
#else
  return 31 - __builtin_clz(positive);
#endif
}

// With kEarly, for a kernel that has not yet waited for the one before it. Only that wait would
// clear the L1 of older values, so this reads past it.
template <bool kEarly, class Value>
RAGTILE_HOST_DEVICE Value load(const Value* address) {
#ifdef __CUDA_ARCH__
  if constexpr (kEarly && std::is_class_v<Value>) {
    using Bits = std::conditional_t<sizeof(Value) == 2, uint16_t, uint32_t>;
    return __builtin_bit_cast(Value, __ldcg(reinterpret_cast<const Bits*>(address)));
  } else if constexpr (kEarly) {
    return __ldcg(address);
  } else
#endif
    return *address;
}

constexpr int kFloatMantissaBits = 23;
constexpr int kFloatBias = 127;
constexpr uint32_t kFloatSign = 0x8000'0000;
constexpr uint32_t kFloatInfinity = 0x7F80'0000;  // also the exponent's mask
constexpr uint32_t kFloatNan = 0x7FC0'0000;

RAGTILE_HOST_DEVICE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
RAGTILE_HOST_DEVICE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// These integers order as the magnitudes do, with NaN above infinity, so their maximum keeps a NaN.
RAGTILE_HOST_DEVICE uint32_t magnitude_bits(float value) { return bits_of(value) & ~kFloatSign; }

RAGTILE_HOST_DEVICE bool is_finite(float value) { return magnitude_bits(value) < kFloatInfinity; }
RAGTILE_HOST_DEVICE bool is_nan(float value) { return magnitude_bits(value) > kFloatInfinity; }

RAGTILE_HOST_DEVICE float power_of_two(int exponent) {
  return float_of(static_cast<uint32_t>(exponent + kFloatBias) << kFloatMantissaBits);
}

}  // namespace ragtile
