// What nvcc gives device code from the host's headers, which NVRTC cannot read.
//
// standard.rs cuts this file at each line of four slashes, which has the names of the header that
// follows. A name that the source uses without an include comes from the first header that has it.
//
// The C headers need nothing installed. libcu++ has some of the same macros, but which ones, and
// whether they are constants, depends on its version. So where it is installed and quick to read it
// comes first, and ours replace them.

//// sys/types.h
#include <cuda_await/int64.h>
#define int64_t __nvcc_int64_t
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef __INT64 int64_t;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;
typedef ptrdiff_t ssize_t;

//// stddef.h cstddef
#if __has_include(<cuda/std/cstddef>)
#include <cuda/std/cstddef>
#endif
#define offsetof(__type, __member) ((size_t)__INTADDR__(&((__type*)0)->__member))
namespace std {
using ::ptrdiff_t;
using ::size_t;
typedef decltype(nullptr) nullptr_t;
}

//// limits.h climits
#if __has_include(<cuda/std/climits>)
#include <cuda/std/climits>
#endif
#define CHAR_BIT 8
#define CHAR_MIN ('\xff' < 0 ? SCHAR_MIN : 0)
#define CHAR_MAX ('\xff' < 0 ? SCHAR_MAX : UCHAR_MAX)
#define SCHAR_MIN (-128)
#define SCHAR_MAX 127
#define UCHAR_MAX 255
#define SHRT_MIN (-32768)
#define SHRT_MAX 32767
#define USHRT_MAX 65535
#define INT_MIN (-INT_MAX - 1)
#define INT_MAX 2147483647
#define UINT_MAX 4294967295U
#ifdef __LP64__
#define LONG_MAX 9223372036854775807L
#else
#define LONG_MAX 2147483647L
#endif
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX (2UL * LONG_MAX + 1)
#define LLONG_MIN (-LLONG_MAX - 1)
#define LLONG_MAX 9223372036854775807LL
#define ULLONG_MAX 18446744073709551615ULL

//// stdint.h cstdint inttypes.h cinttypes
#include <limits.h>
#include <stddef.h>
#include <cuda_await/int64.h>
#undef int64_t
#if __has_include(<cuda/std/cstdint>)
#include <cuda/std/cstdint>
#endif
#define INT8_MIN SCHAR_MIN
#define INT8_MAX SCHAR_MAX
#define UINT8_MAX UCHAR_MAX
#define INT16_MIN SHRT_MIN
#define INT16_MAX SHRT_MAX
#define UINT16_MAX USHRT_MAX
#define INT32_MIN INT_MIN
#define INT32_MAX INT_MAX
#define UINT32_MAX UINT_MAX
#define INT64_MIN (-INT64_MAX - 1)
#define INT64_MAX INT64_C(9223372036854775807)
#define UINT64_MAX UINT64_C(18446744073709551615)
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define PTRDIFF_MAX INT64_MAX
#define SIZE_MAX UINT64_MAX
#define INT8_C(__n) __n
#define UINT8_C(__n) __n
#define INT16_C(__n) __n
#define UINT16_C(__n) __n
#define INT32_C(__n) __n
#define UINT32_C(__n) __n##U
#define INT64_C(__n) __INT64_C(__n)
#define UINT64_C(__n) __UINT64_C(__n)
#ifdef __LP64__
#define __FAST long
#define INT_FAST32_MAX LONG_MAX
#define UINT_FAST32_MAX ULONG_MAX
#else
#define __FAST int
#define INT_FAST32_MAX INT_MAX
#define UINT_FAST32_MAX UINT_MAX
#endif
#define INT_FAST32_MIN (-INT_FAST32_MAX - 1)
#define INT_FAST16_MIN INT_FAST32_MIN
#define INT_FAST16_MAX INT_FAST32_MAX
#define UINT_FAST16_MAX UINT_FAST32_MAX
// libcu++ declares these names as other types than the host's headers do. A declaration cannot be
// replaced, so each name stands for one of ours.
#define int_fast16_t __nvcc_int_fast16_t
#define int_fast32_t __nvcc_int_fast32_t
#define uint_fast16_t __nvcc_uint_fast16_t
#define uint_fast32_t __nvcc_uint_fast32_t
#define int64_t __nvcc_int64_t
#define int_least64_t __nvcc_int_least64_t
#define int_fast64_t __nvcc_int_fast64_t
#define intptr_t __nvcc_intptr_t
#define intmax_t __nvcc_intmax_t
#define uint64_t __nvcc_uint64_t
#define uint_least64_t __nvcc_uint_least64_t
#define uint_fast64_t __nvcc_uint_fast64_t
#define uintptr_t __nvcc_uintptr_t
#define uintmax_t __nvcc_uintmax_t
#define __REPLACED_TYPES                                                                    \
    typedef __FAST int_fast16_t, int_fast32_t;                                              \
    typedef unsigned __FAST uint_fast16_t, uint_fast32_t;                                   \
    typedef __INT64 int64_t, int_least64_t, int_fast64_t, intptr_t, intmax_t;               \
    typedef unsigned __INT64 uint64_t, uint_least64_t, uint_fast64_t, uintptr_t, uintmax_t;
#define __STANDARD_TYPES                                                                    \
    typedef signed char int8_t, int_least8_t, int_fast8_t;                                  \
    typedef short int16_t, int_least16_t;                                                   \
    typedef int int32_t, int_least32_t;                                                     \
    typedef unsigned char uint8_t, uint_least8_t, uint_fast8_t;                             \
    typedef unsigned short uint16_t, uint_least16_t;                                        \
    typedef unsigned uint32_t, uint_least32_t;                                              \
    __REPLACED_TYPES
__STANDARD_TYPES
namespace std { __STANDARD_TYPES }
#if __has_include(<cuda/std/cstdint>)
namespace cuda { namespace std { __REPLACED_TYPES } }
#endif
#define PRId32 "d"
#define PRIu32 "u"
#define PRIx32 "x"
#define PRId64 __PRI64 "d"
#define PRIu64 __PRI64 "u"
#define PRIx64 __PRI64 "x"

//// float.h cfloat
#if __has_include(<cuda/std/cfloat>)
#include <cuda/std/cfloat>
#endif
#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_MIN_10_EXP (-37)
#define FLT_MAX_10_EXP 38
#define FLT_EPSILON 1.1920928955078125e-7F
#define FLT_TRUE_MIN 1.4012984643248171e-45F
#define FLT_MIN 1.1754943508222875e-38F
#define FLT_MAX 3.4028234663852886e38F
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_MIN_10_EXP (-307)
#define DBL_MAX_10_EXP 308
#define DBL_EPSILON 2.2204460492503131e-16
#define DBL_TRUE_MIN 4.9406564584124654e-324
#define DBL_MIN 2.2250738585072014e-308
#define DBL_MAX 1.7976931348623157e308

//// math.h cmath
#include <stdlib.h>
#define INFINITY (1.0F / 0.0F)
#define NAN (-(0.0F / 0.0F))
#define HUGE_VALF (1.0F / 0.0F)
#define HUGE_VAL (1.0 / 0.0)
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
// NVRTC has each function for float and for double, and finds a call with other numbers ambiguous.
// C++ makes that call in double. Only numbers have a `__type`, so `__half` is left alone.
template <class> struct __number {};
#define __NUMBER(__T) template <> struct __number<__T> { typedef double __type; };
__NUMBER(float) __NUMBER(double) __NUMBER(char) __NUMBER(signed char) __NUMBER(unsigned char)
__NUMBER(short) __NUMBER(unsigned short) __NUMBER(int) __NUMBER(unsigned) __NUMBER(long)
__NUMBER(unsigned long) __NUMBER(long long) __NUMBER(unsigned long long)
#define __EXPORT(__f) namespace std { using ::__f; using ::__f##f; }
#define __UNARY(__f)                                                                  \
    template <class __A, class __R = typename __number<__A>::__type>                  \
    __device__ __R __f(__A __a) { return __f((__R)__a); }                             \
    __EXPORT(__f)
#define __BINARY(__f)                                                                 \
    template <class __A, class __B, class __R = typename __number<__A>::__type,       \
              class = typename __number<__B>::__type>                                 \
    __device__ __R __f(__A __a, __B __b) { return __f((__R)__a, (__R)__b); }          \
    __EXPORT(__f)
__UNARY(acos) __UNARY(acosh) __UNARY(asin) __UNARY(asinh) __UNARY(atan) __UNARY(atanh)
__UNARY(cbrt) __UNARY(ceil) __UNARY(cos) __UNARY(cosh) __UNARY(erf) __UNARY(erfc) __UNARY(exp)
__UNARY(exp2) __UNARY(expm1) __UNARY(fabs) __UNARY(floor) __UNARY(lgamma) __UNARY(log)
__UNARY(log10) __UNARY(log1p) __UNARY(log2) __UNARY(logb) __UNARY(nearbyint) __UNARY(rint)
__UNARY(round) __UNARY(sin) __UNARY(sinh) __UNARY(sqrt) __UNARY(tan) __UNARY(tanh)
__UNARY(tgamma) __UNARY(trunc)
__BINARY(atan2) __BINARY(copysign) __BINARY(fdim) __BINARY(fmax) __BINARY(fmin) __BINARY(fmod)
__BINARY(hypot) __BINARY(nextafter) __BINARY(pow) __BINARY(remainder)
__EXPORT(fma) __EXPORT(frexp) __EXPORT(ilogb) __EXPORT(ldexp) __EXPORT(llrint) __EXPORT(llround)
__EXPORT(lrint) __EXPORT(lround) __EXPORT(modf) __EXPORT(nan) __EXPORT(remquo) __EXPORT(scalbn)
namespace std {
using ::isfinite;
using ::isinf;
using ::isnan;
using ::signbit;
}

//// stdlib.h cstdlib
#include <stddef.h>
#define RAND_MAX 2147483647
namespace std {
using ::abs;
using ::free;
using ::labs;
using ::llabs;
using ::malloc;
}

//// string.h cstring memory.h
#include <stddef.h>
namespace std {
using ::memcpy;
using ::memset;
}

//// stdio.h cstdio
#include <stddef.h>
namespace std { using ::printf; }

//// time.h ctime
namespace std {
using ::clock;
using ::clock_t;
}

//// algorithm
namespace std {
template <class __T>
__device__ constexpr const __T& min(const __T& __a, const __T& __b) { return __b < __a ? __b : __a; }
template <class __T>
__device__ constexpr const __T& max(const __T& __a, const __T& __b) { return __a < __b ? __b : __a; }
template <class __T>
__device__ constexpr const __T& clamp(const __T& __a, const __T& __low, const __T& __high) {
    return std::min(std::max(__a, __low), __high);
}
}

//// type_traits
#include <stddef.h>
#include <cuda/std/type_traits>
namespace std { using namespace ::cuda::std; }

//// limits
#include <cuda/std/limits>
namespace std { using ::cuda::std::numeric_limits; }

//// utility
#include <type_traits>
#include <cuda/std/utility>

//// array
#include <utility>
#include <cuda/std/array>

//// tuple
#include <utility>
#include <cuda/std/tuple>

//// functional
#include <utility>
#include <cuda/std/functional>

//// assert.h cassert stdarg.h cstdarg stdbool.h initializer_list new iostream
// NVRTC has all that device code can use of these.

//// cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h
// The same goes for these, which stand in where CUDA's headers are not installed.

//// cuda_await/int64.h
// The host's 64-bit integer. A source that does not compile with it is tried with NVRTC's own.
#if defined(__LP64__) && !defined(__CUDA_AWAIT_LONG_LONG)
#define __INT64 long
#define __PRI64 "l"
#define __INT64_C(__n) __n##L
#define __UINT64_C(__n) __n##UL
#else
#define __INT64 long long
#define __PRI64 "ll"
#define __INT64_C(__n) __n##LL
#define __UINT64_C(__n) __n##ULL
#endif

//// cuda_await/dependent_launch.h
__device__ inline void cudaGridDependencySynchronize() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}
__device__ inline void cudaTriggerProgrammaticLaunchCompletion() {
    asm volatile("griddepcontrol.launch_dependents;");
}

//// cuda_await/launch.h
// With these, a host function that launches a kernel compiles, and is then dropped as unused.
extern "C" __device__ void* cudaGetParameterBufferV2(void*, dim3, dim3, unsigned);
extern "C" __device__ cudaError_t cudaLaunchDeviceV2(void*, cudaStream_t);
