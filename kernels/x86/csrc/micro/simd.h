// Vectors of the ISA's width. Arithmetic uses the compiler's vector extension; only the
// operations that it lacks are written per instruction set.
#pragma once

#include <type_traits>

#include "../microkernels.h"

#if PQ_BITS > 128 && defined(PQ_EMULATE)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#elif PQ_BITS > 128
#include <immintrin.h>
#endif

// Forced inlining and unrolling keep vectors in registers, and take most of the build's time. Builds that do not aim at
// speed go without.
#if PQ_BITS > 128 && defined(__OPTIMIZE__) && !defined(PQ_EMULATE)
#define PQ_INLINED __attribute__((always_inline))
#define PQ_FOR_UNROLLED _Pragma("GCC unroll 26") for
#else
#define PQ_INLINED
#define PQ_FOR_UNROLLED for
#endif
#define PQ_INLINE inline PQ_INLINED

namespace pq {
// Every ISA compiles these headers. Internal linkage keeps the linker from mixing their code.
namespace {

#if defined(PQ_VNNI)
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif
constexpr int kStreamAhead = kVnni ? 2048 : 512;  // how many bytes ahead a stream is fetched
constexpr int kBytes = PQ_BITS / 8;
constexpr int kLanes = kBytes / 4;
constexpr int kPerPanel = kPanel / kLanes;  // vectors of 32-bit lanes in a panel
constexpr int kPanelsInRegisters =
    kBytes == 64 ? kTilePanels : 1;  // the sums of six rows of so many fill the registers

typedef float F32 __attribute__((vector_size(kBytes)));
typedef int32_t I32 __attribute__((vector_size(kBytes)));
typedef std::uint32_t U32 __attribute__((vector_size(kBytes)));
typedef int16_t I16 __attribute__((vector_size(kBytes)));
typedef std::uint16_t U16 __attribute__((vector_size(kBytes)));
typedef int8_t I8 __attribute__((vector_size(kBytes)));
typedef uint8_t U8 __attribute__((vector_size(kBytes)));
typedef uint8_t Bytes16 __attribute__((vector_size(16)));

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls `body` with a number from 1 to kLargest as a compile-time constant.
template <int kLargest, class Body>
PQ_INLINE void with_constant(int number, Body body) {
  if (number == kLargest) return body(Constant<kLargest>());
  if constexpr (kLargest > 1) with_constant<kLargest - 1>(number, body);
}

// Calls `body(first, count)` for runs of at most kMost rows, of nearly equal counts, which are compile-time constants.
template <int kMost, class Body>
PQ_INLINE void in_even_runs(int rows, Body body) {
  const int runs = (rows + kMost - 1) / kMost, least = runs ? rows / runs : 0, longer = rows - runs * least;
  for (int run = 0, first = 0; run < runs; first += least + (run++ < longer)) {
    with_constant<kMost>(least + (run < longer), [&](auto count) { body(first, count); });
  }
}

template <class Vector>
PQ_INLINE Vector load(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
PQ_INLINE void store(void* target, Vector vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

// If either is NaN, both return b.
template <class T>
PQ_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
PQ_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

PQ_INLINE F32 splat(float value) { return value - F32{}; }
PQ_INLINE I32 splat(int32_t value) { return value - I32{}; }
PQ_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

// Sums wrap: a partial sum may overflow as long as the whole one does not.
PQ_INLINE I32 add(I32 a, I32 b) { return I32(U32(a) + U32(b)); }

#if PQ_BITS > 128

#if PQ_BITS == 512
using Register = __m512i;
using FloatRegister = __m512;
#if defined(PQ_EMULATE)
#define PQ_OP(name) simde_mm512_##name  // SIMDe 0.7's alias for madd_epi16 is broken
#else
#define PQ_OP(name) _mm512_##name
#endif
#else
using Register = __m256i;
using FloatRegister = __m256;
#define PQ_OP(name) _mm256_##name
#endif

// Adjacent pairs of unsigned bytes times signed bytes, summed with saturation.
PQ_INLINE I16 multiply_bytes(I32 a, I32 b) { return I16(PQ_OP(maddubs_epi16)(Register(a), Register(b))); }
// Adjacent pairs of words, multiplied and summed.
PQ_INLINE I32 multiply_words(I16 a, I16 b) { return I32(PQ_OP(madd_epi16)(Register(a), Register(b))); }
// Elements of a and b in turn, from the low or the high half of each 128-bit lane.
PQ_INLINE I32 interleave_low(U8 a, U8 b) { return I32(PQ_OP(unpacklo_epi8)(Register(a), Register(b))); }
PQ_INLINE I32 interleave_high(U8 a, U8 b) { return I32(PQ_OP(unpackhi_epi8)(Register(a), Register(b))); }
PQ_INLINE I16 interleave_low(I16 a, I16 b) { return I16(PQ_OP(unpacklo_epi16)(Register(a), Register(b))); }
PQ_INLINE I16 interleave_high(I16 a, I16 b) { return I16(PQ_OP(unpackhi_epi16)(Register(a), Register(b))); }
PQ_INLINE I32 interleave_low(I32 a, I32 b) { return I32(PQ_OP(unpacklo_epi32)(Register(a), Register(b))); }
PQ_INLINE I32 interleave_high(I32 a, I32 b) { return I32(PQ_OP(unpackhi_epi32)(Register(a), Register(b))); }
PQ_INLINE I16 add_saturating(I16 a, I16 b) { return I16(PQ_OP(adds_epi16)(Register(a), Register(b))); }
PQ_INLINE F32 max(F32 a, F32 b) { return F32(PQ_OP(max_ps)(FloatRegister(a), FloatRegister(b))); }
PQ_INLINE F32 min(F32 a, F32 b) { return F32(PQ_OP(min_ps)(FloatRegister(a), FloatRegister(b))); }

#else

PQ_INLINE I32 multiply_words(I16 a, I16 b) {
  I32 sums;
  for (int i = 0; i < kLanes; ++i) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
}
PQ_INLINE I16 multiply_bytes(I32 a, I32 b) {
  const U16 even = (U16(a) & 255) * U16(I16(U16(b) << 8) >> 8), odd = (U16(a) >> 8) * U16(I16(b) >> 8);
  return I16(even + odd);  // callers have proved that this cannot overflow
}
PQ_INLINE I32 interleave_from(int first, U8 a, U8 b) {
  U8 bytes;
  for (int i = 0; i < kBytes; ++i) bytes[i] = (i % 2 ? b : a)[first + i / 2];
  return I32(bytes);
}
PQ_INLINE I32 interleave_low(U8 a, U8 b) { return interleave_from(0, a, b); }
PQ_INLINE I32 interleave_high(U8 a, U8 b) { return interleave_from(kBytes / 2, a, b); }
PQ_INLINE I16 interleave_low(I16 a, I16 b) { return I16{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]}; }
PQ_INLINE I16 interleave_high(I16 a, I16 b) { return I16{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}; }
PQ_INLINE I32 interleave_low(I32 a, I32 b) { return I32{a[0], b[0], a[1], b[1]}; }
PQ_INLINE I32 interleave_high(I32 a, I32 b) { return I32{a[2], b[2], a[3], b[3]}; }

#endif

PQ_INLINE F32 square_root(F32 x) {
#if PQ_BITS > 128 && !defined(PQ_EMULATE)
  return F32(PQ_OP(sqrt_ps)(FloatRegister(x)));
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// Each byte, which is below 16, picks one from its own 128-bit lane of the table.
PQ_INLINE U8 look_up(U8 table, U8 indices) {
#if PQ_BITS > 128
  return U8(PQ_OP(shuffle_epi8)(Register(table), Register(indices)));
#else
  for (int i = 0; i < kBytes; ++i) indices[i] = table[indices[i]];
  return indices;
#endif
}

// The lowest four bits of each lane pick a float.
PQ_INLINE F32 look_up(const F32 (&table)[kPerPanel], U32 indices) {
#if PQ_BITS == 512 && !defined(PQ_EMULATE)
  return _mm512_permutexvar_ps(Register(indices), table[0]);
#elif PQ_BITS == 256
  const auto from = [&](int half) { return _mm256_permutevar8x32_ps(FloatRegister(table[half]), Register(indices)); };
  return F32(_mm256_blendv_ps(from(0), from(1), FloatRegister(indices << 28)));
#else
  F32 values;
  for (int i = 0; i < kLanes; ++i) values[i] = table[indices[i] % kPanel / kLanes][indices[i] % kLanes];
  return values;
#endif
}

// Transposes the 4x4 dwords that four vectors have in each 128-bit lane.
PQ_INLINE void transpose_lanes(I32 (&v)[4]) {
  const I32 a = interleave_low(v[0], v[2]), b = interleave_low(v[1], v[3]), c = interleave_high(v[0], v[2]),
            d = interleave_high(v[1], v[3]);
  v[0] = interleave_low(a, b), v[1] = interleave_high(a, b), v[2] = interleave_low(c, d), v[3] = interleave_high(c, d);
}

// Adds groups of four unsigned bytes times signed bytes. Only with VNNI is that safe for all of them.
PQ_INLINE I32 add_byte_products(I32 sums, I32 a, I32 b) {
#if defined(PQ_VNNI) && PQ_BITS == 256 && !defined(PQ_EMULATE)
  return I32(_mm256_dpbusd_avx_epi32(Register(sums), Register(a), Register(b)));
#elif defined(PQ_VNNI)
  return I32(PQ_OP(dpbusd_epi32)(Register(sums), Register(a), Register(b)));
#else
  return add(sums, multiply_words(multiply_bytes(a, b), I16{} + 1));
#endif
}

PQ_INLINE I32 add_word_products(I32 sums, I32 a, I32 b) {
#if defined(PQ_VNNI) && PQ_BITS == 256 && !defined(PQ_EMULATE)
  return I32(_mm256_dpwssd_avx_epi32(Register(sums), Register(a), Register(b)));
#elif defined(PQ_VNNI) && !defined(PQ_EMULATE)
  return I32(_mm512_dpwssd_epi32(Register(sums), Register(a), Register(b)));
#else
  return add(sums, multiply_words(I16(a), I16(b)));
#endif
}

#if PQ_BITS == 512 && !defined(PQ_EMULATE)

PQ_INLINE I32 round_to_int(F32 x) { return I32(_mm512_cvtps_epi32(x)); }
PQ_INLINE I32 load_as_ints(const std::uint16_t* p) { return I32(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
PQ_INLINE I32 load_as_ints(const uint8_t* p) { return I32(_mm512_cvtepu8_epi32(load<__m128i>(p))); }
PQ_INLINE I16 load_as_words(const uint8_t* p) { return I16(_mm512_cvtepu8_epi16(load<__m256i>(p))); }
PQ_INLINE I16 load_as_words(const int8_t* p) { return I16(_mm512_cvtepi8_epi16(load<__m256i>(p))); }
PQ_INLINE void store_words(int16_t* p, I32 x) { store(p, _mm512_cvtepi32_epi16(Register(x))); }
PQ_INLINE Bytes16 to_bytes(const I32 (&panel)[kPerPanel]) { return Bytes16(_mm512_cvtepi32_epi8(Register(panel[0]))); }

#elif PQ_BITS == 256

PQ_INLINE I32 round_to_int(F32 x) { return I32(_mm256_cvtps_epi32(x)); }
PQ_INLINE I32 load_as_ints(const std::uint16_t* p) { return I32(_mm256_cvtepu16_epi32(load<__m128i>(p))); }
PQ_INLINE I32 load_as_ints(const uint8_t* p) { return I32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)))); }
PQ_INLINE I16 load_as_words(const uint8_t* p) { return I16(_mm256_cvtepu8_epi16(load<__m128i>(p))); }
PQ_INLINE I16 load_as_words(const int8_t* p) { return I16(_mm256_cvtepi8_epi16(load<__m128i>(p))); }
PQ_INLINE void store_words(int16_t* p, I32 x) {
  store(p, _mm_packs_epi32(_mm256_castsi256_si128(Register(x)), _mm256_extracti128_si256(Register(x), 1)));
}
PQ_INLINE Bytes16 to_bytes(const I32 (&panel)[kPerPanel]) {
  const Register words = _mm256_packs_epi32(Register(panel[0]), Register(panel[1]));
  const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  return Bytes16(_mm_shuffle_epi32(bytes, 0b11'01'10'00));
}

#else

// To nearest, ties to even, below 2^22: adding the constant pushes the fraction out of the mantissa.
PQ_INLINE I32 round_to_int(F32 x) { return I32(U32(x + 12582912.f) - U32(splat(12582912.f))); }
template <class Vector, class Byte>
PQ_INLINE Vector load_widened(const Byte* p) {
  Vector vector;
  for (unsigned i = 0; i < sizeof vector / sizeof vector[0]; ++i) vector[i] = p[i];
  return vector;
}
template <class Narrow>
PQ_INLINE I32 load_as_ints(const Narrow* p) {
  return load_widened<I32>(p);
}
template <class Byte>
PQ_INLINE I16 load_as_words(const Byte* p) {
  return load_widened<I16>(p);
}
PQ_INLINE void store_words(int16_t* p, I32 x) {
  for (int i = 0; i < kLanes; ++i) p[i] = x[i];
}
PQ_INLINE Bytes16 to_bytes(const I32 (&panel)[kPerPanel]) {
  Bytes16 bytes;
  for (int i = 0; i < kPanel; ++i) bytes[i] = panel[i / kLanes][i % kLanes];
  return bytes;
}

#endif

#if PQ_BITS == 512 && !defined(PQ_EMULATE)
PQ_INLINE F32 nearest_whole(F32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
PQ_INLINE F32 times_power_of_two(F32 x, F32 power) { return _mm512_scalef_ps(x, nearest_whole(power)); }
#else
PQ_INLINE F32 nearest_whole(F32 x) { return to_float(round_to_int(x)); }
// The power is rounded, and must then be that of a normal float.
PQ_INLINE F32 times_power_of_two(F32 x, F32 power) { return x * F32((U32(round_to_int(power)) + 127) << 23); }
#endif

// For values that fit in 16 bits.
PQ_INLINE void store_words(int16_t* p, I32 first, I32 second) {
#if PQ_BITS == 512 && !defined(PQ_EMULATE)
  store(p, _mm512_permutexvar_epi64(Register{0, 2, 4, 6, 1, 3, 5, 7},
                                    _mm512_packs_epi32(Register(first), Register(second))));
#elif PQ_BITS == 256
  store(p, _mm256_permute4x64_epi64(_mm256_packs_epi32(Register(first), Register(second)), 0b11'01'10'00));
#else
  store_words(p, first), store_words(p + kLanes, second);
#endif
}

// Packs four vectors of codes, each 128-bit lane by itself, which undoes two rounds of interleaving. Negative ones
// become zero.
PQ_INLINE U8 pack_lanes(const I32 (&codes)[4]) {
#if PQ_BITS > 128
  const auto words = [&](int i) { return PQ_OP(packs_epi32)(Register(codes[i]), Register(codes[i + 1])); };
  return U8(PQ_OP(packus_epi16)(words(0), words(2)));
#else
  U8 bytes;
  for (int i = 0; i < kBytes; ++i) bytes[i] = max(codes[i / kLanes][i % kLanes], 0);
  return bytes;
#endif
}

// The same in their order.
PQ_INLINE U8 pack_bytes(const I32 (&codes)[4]) {
#if PQ_BITS == 512
  return U8(PQ_OP(permutexvar_epi32)(Register(I32{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}),
                                     Register(pack_lanes(codes))));
#elif PQ_BITS == 256
  return U8(_mm256_permutevar8x32_epi32(Register(pack_lanes(codes)), Register(I32{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  return pack_lanes(codes);
#endif
}

PQ_INLINE Bytes16 part_of(U8 bytes, int index) {
#if PQ_BITS == 256
  return Bytes16(index ? _mm256_extracti128_si256(Register(bytes), 1) : _mm256_castsi256_si128(Register(bytes)));
#else
  return load<Bytes16>(reinterpret_cast<char*>(&bytes) + 16 * index);
#endif
}

// Sixteen bytes from each of so many places.
PQ_INLINE I32 load_parts(const int32_t* first, int64_t stride) {
#if PQ_BITS == 512 && !defined(PQ_EMULATE)
  __m512i parts = _mm512_broadcast_i32x4(load<__m128i>(first));
  PQ_FOR_UNROLLED (int i = 1; i < 4; ++i)
    parts = _mm512_mask_broadcast_i32x4(parts, 15 << 4 * i, load<__m128i>(first + i * stride));
#elif PQ_BITS == 256
  const Register parts =
      _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(first)), load<__m128i>(first + stride), 1);
#else
  I32 parts;
  for (int i = 0; i < kLanes; ++i) parts[i] = load<int32_t>(first + i / 4 * stride + i % 4);
#endif
  return I32(parts);
}

// The first `count` bytes, and zeros. Nothing past them is touched.
template <class Vector>
PQ_INLINE Vector load_first(const void* source, int count) {
#if PQ_BITS == 512 && !defined(PQ_EMULATE)
  if constexpr (sizeof(Vector) == 16) return Vector(_mm_maskz_loadu_epi8((1 << count) - 1, source));
  const __m512i bytes = _mm512_maskz_loadu_epi8(~0ull >> (64 - count), source);
#else
  if (count == sizeof(Vector)) return load<Vector>(source);
#if PQ_BITS == 256 && !defined(PQ_EMULATE)
  if constexpr (sizeof(Vector) == kBytes) {
    const Register mask = Register(I32{0, 4, 8, 12, 16, 20, 24, 28} < count);
    if (count % 4 == 0) return Vector(_mm256_maskload_epi32(static_cast<const int*>(source), mask));
  }
#endif
  uint8_t bytes[sizeof(Vector)] = {};
  count == sizeof bytes / 2 ? __builtin_memcpy(bytes, source, sizeof bytes / 2)
                            : __builtin_memcpy(bytes, source, count);
#endif
  return load<Vector>(&bytes);
}

template <class Vector>
PQ_INLINE void store_first(void* target, Vector vector, int count) {
#if PQ_BITS == 512 && !defined(PQ_EMULATE)
  if (__builtin_constant_p(count) && count == sizeof vector) return store(target, vector);
  if constexpr (sizeof vector == 16)
    _mm_mask_storeu_epi8(target, (1 << count) - 1, __m128i(vector));
  else
    _mm512_mask_storeu_epi8(target, ~0ull >> (64 - count), Register(vector));
#else
  if (count == sizeof vector) return store(target, vector);
  const Vector copy = vector;
  count == sizeof copy / 2 ? __builtin_memcpy(target, &copy, sizeof copy / 2) : __builtin_memcpy(target, &copy, count);
#endif
}

template <class Vector>
PQ_INLINE auto sum_lanes(Vector vector) {
  typedef __typeof__(+vector[0]) Quarter __attribute__((vector_size(16)));
  Quarter sum = load<Quarter>(&vector);
  PQ_FOR_UNROLLED (int i = 16; i < kBytes; i += 16) sum += load<Quarter>(reinterpret_cast<char*>(&vector) + i);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// The largest element.
template <class Vector>
PQ_INLINE auto largest(Vector vector) {
  typedef __typeof__(vector[0]) Element;
  typedef Element Lane __attribute__((vector_size(16)));
  typedef std::uint64_t Halves __attribute__((vector_size(16)));
  Lane peak = load<Lane>(&vector);
  PQ_FOR_UNROLLED (size_t i = 16; i < sizeof vector; i += 16)
    peak = max(peak, load<Lane>(reinterpret_cast<char*>(&vector) + i));
  peak = max(peak, Lane(Halves{Halves(peak)[1], 0}));
  PQ_FOR_UNROLLED (size_t shift = 32; shift >= 8 * sizeof(Element); shift /= 2)
    peak = max(peak, Lane(Halves(peak) >> shift));
  return Element(peak[0]);
}

template <class Vector>
PQ_INLINE bool any(Vector mask) {
#if PQ_BITS == 256
  return _mm256_movemask_epi8(Register(mask));
#else
  return largest(U32(mask));
#endif
}

PQ_INLINE U8 repeat(Bytes16 bytes) {
  U8 repeated;
  PQ_FOR_UNROLLED (int i = 0; i < kBytes; i += 16) store(reinterpret_cast<char*>(&repeated) + i, bytes);
  return repeated;
}

// Four bytes in every 32-bit lane.
PQ_INLINE I32 broadcast(const void* p) { return splat(load<int32_t>(p)); }

#if PQ_BITS > 128 && !defined(PQ_EMULATE)
#define PQ_VECTOR_OPERAND "v"
#else
#define PQ_VECTOR_OPERAND "m"
#endif

// Keeps a value in a register, and keeps the compiler from reordering the sums around it.
template <class Vector>
PQ_INLINE Vector pinned(Vector vector) {
#if PQ_BITS > 128 && !defined(PQ_EMULATE)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Keeps the compiler from reading through a pointer early, into registers that a loop needs.
template <class T>
PQ_INLINE const T* afresh(const T* pointer) {
  asm volatile("" : "+r"(pointer) : : "memory");
  return pointer;
}

}  // namespace
}  // namespace pq
