// The few names of the standard library that the templates use. NVRTC has no standard headers, and
// CUDA's own replacements would take longer to parse than a kernel takes to compile.
#pragma once

// NOLINTBEGIN(google-runtime-int)
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using size_t = decltype(sizeof 0);
// NOLINTEND(google-runtime-int)

#define UINT8_MAX 255
#define INT8_MAX 127
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MAX 32767
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MAX 9223372036854775807L
#define INT64_MIN (-INT64_MAX - 1)
#define INFINITY (std::bit_cast<float>(0x7f800000))

namespace std {

template <typename To, typename From>
inline To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <bool kCondition, typename IfTrue, typename IfFalse>
struct conditional {
  using type = IfTrue;
};
template <typename IfTrue, typename IfFalse>
struct conditional<false, IfTrue, IfFalse> {
  using type = IfFalse;
};
template <bool kCondition, typename IfTrue, typename IfFalse>
using conditional_t = typename conditional<kCondition, IfTrue, IfFalse>::type;

#define OPWIRE_MATH_OVERLOADS(name)                   \
  inline float name(float x) { return ::name##f(x); } \
  inline double name(double x) { return ::name(x); }
OPWIRE_MATH_OVERLOADS(exp)
OPWIRE_MATH_OVERLOADS(log)
OPWIRE_MATH_OVERLOADS(sqrt)
OPWIRE_MATH_OVERLOADS(floor)
OPWIRE_MATH_OVERLOADS(rint)
OPWIRE_MATH_OVERLOADS(sin)
OPWIRE_MATH_OVERLOADS(cos)
OPWIRE_MATH_OVERLOADS(atan)
OPWIRE_MATH_OVERLOADS(erf)
OPWIRE_MATH_OVERLOADS(erfc)
#define OPWIRE_BINARY_MATH_OVERLOADS(name)                        \
  inline float name(float x, float y) { return ::name##f(x, y); } \
  inline double name(double x, double y) { return ::name(x, y); }
OPWIRE_BINARY_MATH_OVERLOADS(fmod)
OPWIRE_BINARY_MATH_OVERLOADS(pow)
OPWIRE_BINARY_MATH_OVERLOADS(atan2)
inline float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return ::fma(a, b, c); }

}  // namespace std
