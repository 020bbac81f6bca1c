/* Vectors of floats as wide as the host's registers, on the vector extensions of GCC and Clang.
 *
 * Everything that depends on the instruction set is here or in bytes.h. -DLANES=n and -DREGISTERS=n
 * give another host's shapes, and -DPORTABLE leaves out the intrinsics. With -DPAIRS, bfloat16 is
 * multiplied two at a time: by one instruction where the target has it, or else by several.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernels need a little-endian CPU"
#endif

#if defined(__AVX512F__)
#define INSTRUCTION_SET "AVX-512"
#define HOST_LANES 16
#define HOST_REGISTERS 32
#elif defined(__AVX2__)
#define INSTRUCTION_SET "AVX2"
#define HOST_LANES 8
#define HOST_REGISTERS 16
#elif defined(__aarch64__)
#define INSTRUCTION_SET "NEON"
#define HOST_LANES 4
#define HOST_REGISTERS 32
#else
#define INSTRUCTION_SET "portable"
#define HOST_LANES 4
#define HOST_REGISTERS 16
#endif

#ifndef LANES
#define LANES HOST_LANES
#endif
#ifndef REGISTERS
#define REGISTERS HOST_REGISTERS
#endif

#if defined(__clang__) || __GNUC__ >= 12
#define CAN_JOIN_VECTORS
#endif

#if !defined(PORTABLE) && defined(__AVX2__) && defined(__F16C__) && \
    (LANES == HOST_LANES || LANES == 8 || (LANES == 16 && defined(CAN_JOIN_VECTORS)))
#define WITH_AVX2
#include <immintrin.h>
#elif !defined(PORTABLE) && defined(__aarch64__) && LANES == 4
#define WITH_NEON
#include <arm_neon.h>
#endif

/* Callers pass constants for tile sizes and dtypes, so loops unroll and tiles stay in registers. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* Given a count, Clang unrolls before inlining, and the tiles end up in memory. */
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")
#endif

#ifndef PAIRS
#define PAIRS 0
#endif

#define CACHE_LINE 64
#define LOG2_E 1.4426950408889634f
#define ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the low bits */

enum dtype { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 /* e4m3, without infinities */ };

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef float loose_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t loose_uvec __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint16_t loose_hvec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int16_t signed_hvec __attribute__((vector_size(2 * LANES)));
typedef int8_t loose_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }
INLINE size_t size_of(enum dtype dtype) { return dtype == FLOAT32 ? 4 : dtype == FLOAT8 ? 1 : 2; }

INLINE vec load(const float *from) { return *(const loose_vec *)from; }
INLINE void store(float *to, vec x) { *(loose_vec *)to = x; }
INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* b, if either is NaN. */
INLINE vec larger(vec a, vec b) {
#if defined(WITH_AVX2) && LANES == 8
    return _mm256_max_ps(a, b);
#elif defined(WITH_AVX2) && defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* Fused wherever the CPU can, so that the compiler cannot choose differently in two places. */
INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(WITH_AVX2) && LANES == 8 && defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(WITH_AVX2) && LANES == 16 && defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(WITH_NEON)
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

/* Left alone, GCC loads a vector again for each of its uses, and loads become the bottleneck. */
INLINE vec in_register(vec x) {
#if !defined(PORTABLE) && defined(__AVX2__) && LANES == HOST_LANES
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE float sum_lanes(vec x) {
    typedef float quad __attribute__((vector_size(16)));
    quad sum = {x[0], x[1], x[2], x[3]};
    UNROLL for (int i = 4; i < LANES; i += 4) sum += (quad){x[i], x[i + 1], x[i + 2], x[i + 3]};
    sum += (quad){sum[2], sum[3], sum[0], sum[1]};
    return sum[0] + sum[1];
}

/* first, first + step and so on, one for each lane. */
#define FOUR_FROM(first, step) (first), (first) + (step), (first) + 2 * (step), (first) + 3 * (step)
#define EIGHT_FROM(first, step) FOUR_FROM(first, step), FOUR_FROM((first) + 4 * (step), step)
#if LANES == 4
#define EACH_LANE FOUR_FROM
#elif LANES == 8
#define EACH_LANE EIGHT_FROM
#else
#define EACH_LANE(first, step) EIGHT_FROM(first, step), EIGHT_FROM((first) + 8 * (step), step)
#endif

#ifdef CAN_JOIN_VECTORS
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE ivec lane_numbers(void) { return (ivec){EACH_LANE(0, 1)}; }
INLINE vec even_lanes(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(0, 2)); }
INLINE vec odd_lanes(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(1, 2)); }

/* In every lane. */
INLINE vec largest_lane(vec x) {
    UNROLL for (int i = 1; i < LANES; i *= 2) x = larger(even_lanes(x, x), odd_lanes(x, x));
    return x;
}

/* Lane i is the sum of the lanes of x[i]. */
INLINE vec sum_each(const vec x[LANES]) {
    vec tree[2 * LANES]; /* node i has the children 2i and 2i + 1 */
    UNROLL for (int i = 0; i < LANES; i++) tree[LANES + i] = x[i];
    UNROLL for (int i = LANES - 1; i > 0; i--) {
        vec left = tree[2 * i], right = tree[2 * i + 1];
        tree[i] = even_lanes(left, right) + odd_lanes(left, right);
    }
    return tree[1];
}

INLINE void transpose(vec x[LANES]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec sorted[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            sorted[i] = even_lanes(x[2 * i], x[2 * i + 1]);
            sorted[LANES / 2 + i] = odd_lanes(x[2 * i], x[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < LANES; i++) x[i] = sorted[i];
    }
}

/* 2 to the x, for x below 127. Tiny results become zero, since subnormals are slow. */
INLINE vec power_of_two(vec x) {
    vec rounded = x + ROUNDER;
    vec f = x - (rounded - ROUNDER);
    vec series = f * 1.5403530e-4f + 1.3333558e-3f; /* Taylor: ln(2)^n / n! */
    series = series * f + 9.6181291e-3f;
    series = series * f + 5.5504109e-2f;
    series = series * f + 2.4022651e-1f;
    series = series * f + 6.9314718e-1f;
    series = series * f + 1.0f;
#if defined(WITH_AVX2) && LANES == 16 && defined(__AVX512F__)
    __mmask16 not_tiny = _mm512_cmp_ps_mask(x, splat(-100.0f), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(not_tiny, series, rounded - ROUNDER);
#else
    vec scale = (vec)(((uvec)rounded + 127) << 23);
    return choose(x < -100.0f, splat(0), series * scale);
#endif
}

INLINE vec times_sigmoid(vec x, vec of) {
    vec exponent = of * -LOG2_E;
    return choose(exponent > 100.0f, splat(0), x / (1.0f + power_of_two(exponent)));
}

INLINE vec sigmoid(vec x) { return times_sigmoid(splat(1), x); }
INLINE vec silu(vec x) { return times_sigmoid(x, x); }
INLINE vec hyperbolic_tangent(vec x) { return times_sigmoid(splat(2), x + x) - 1.0f; }

/* log(1 + e^x). With z = y / (2 + y), log(1 + y) is 2 (z + z^3 / 3 + z^5 / 5 + ...). */
INLINE vec softplus(vec x) {
    vec y = power_of_two(larger(x, -x) * -LOG2_E), z = y / (2.0f + y), series = {0};
    UNROLL for (int n = 13; n > 0; n -= 2) series = series * z * z + 2.0f / n;
    return larger(splat(0), x) + series * z;
}

/* The tanh approximation: (1 + tanh(u)) / 2 is sigmoid(2u), and 1.59577 is 2 sqrt(2 / pi). */
INLINE vec gelu(vec x) { return times_sigmoid(x, x * 1.5957691f * (x * x * 0.044715f + 1.0f)); }

#if defined(WITH_AVX2) && LANES == 8
#define WIDEN(how, from) _mm256_##how(_mm_loadu_si128(from))
#elif defined(WITH_AVX2) && defined(__AVX512F__)
#define WIDEN(how, from) _mm512_##how(_mm256_loadu_si256(from))
#elif defined(WITH_AVX2) /* in two halves, so that the tiles of AVX-512 can be tested without it */
#define WIDEN(how, from)                                                                        \
    __builtin_shufflevector((__m256)_mm256_##how(_mm_loadu_si128(from)),                        \
                            (__m256)_mm256_##how(_mm_loadu_si128((const __m128i *)(from) + 1)), \
                            0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#endif

INLINE uvec load_halves(const void *from) {
#if defined(WITH_AVX2)
    return (uvec)WIDEN(cvtepu16_epi32, from);
#elif defined(WITH_NEON)
    return (uvec)vmovl_u16(vld1_u16(from));
#else
    return __builtin_convertvector(*(const loose_hvec *)from, uvec);
#endif
}

INLINE vec load_float16(const void *from) {
#if defined(WITH_AVX2)
    return (vec)WIDEN(cvtph_ps, from);
#elif defined(WITH_NEON)
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    uvec bits = load_halves(from), exponent = bits & 0x7c00;
    uvec normal = ((bits & 0x7fff) << 13) + (112u << 23);
    vec subnormal = (vec)(normal + (1u << 23)) - 0x1p-14f;
    vec finite = choose(exponent == 0, subnormal, (vec)normal);
    vec magnitude = choose(exponent == 0x7c00, (vec)(normal | 0x7f800000), finite);
    return (vec)((uvec)magnitude | (bits & 0x8000) << 16);
#endif
}

INLINE hvec load_sign_extended(const void *bytes) {
#if defined(WITH_AVX2) && LANES == 8
    return (hvec)_mm_cvtepi8_epi16(_mm_loadl_epi64(bytes));
#elif defined(WITH_AVX2)
    return (hvec)_mm256_cvtepi8_epi16(_mm_loadu_si128(bytes));
#elif defined(WITH_NEON)
    int32_t four;
    memcpy(&four, bytes, sizeof four);
    return (hvec)vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))));
#else
    return (hvec)__builtin_convertvector(*(const loose_bytes *)bytes, signed_hvec);
#endif
}

/* A float8's exponent and fraction, put in the place of a float16's, give its value over 256. */
#define FLOAT8_SHRINKAGE 256.0f

INLINE vec load_shrunk_float8(const void *from) {
    hvec bits = load_sign_extended(from) << 7;
    /* The exponent's top bit is now a copy of the sign. It must be set for NaN alone, whose seven
     * ones are the only ones that carry into it. */
    bits ^= (bits + 0x80) & 0x4000;
    return load_float16(&bits);
}

/* LANES consecutive elements of any dtype. */
INLINE vec load_as(enum dtype dtype, const void *from) {
    if (dtype == FLOAT32) return load(from);
    if (dtype == FLOAT8) return load_shrunk_float8(from) * FLOAT8_SHRINKAGE;
    return dtype == BFLOAT16 ? (vec)(load_halves(from) << 16) : load_float16(from);
}

/* Whether `load_as` takes only a few instructions. */
INLINE int widens_quickly(enum dtype dtype) {
#if defined(WITH_AVX2) || defined(WITH_NEON)
    return dtype != FLOAT8;
#else
    return dtype == FLOAT32 || dtype == BFLOAT16;
#endif
}

INLINE uvec round_to_bfloat16(vec x) {
    uvec bits = (uvec)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uvec)choose(x != x, (vec)(bits >> 16 | 0x40), (vec)nearest_even);
}

INLINE int in_pairs(enum dtype dtype) { return PAIRS && dtype == BFLOAT16; }

/* sum + x * *scalar. If `paired`, each 32 bits of the two hold two bfloat16, for a dot product. */
INLINE vec add_product(int paired, vec sum, vec x, const float *scalar) {
    if (!paired) return sum + x * *scalar;
    uint32_t bits;
    memcpy(&bits, scalar, sizeof bits);
    uvec pairs = (uvec)x, pair = (uvec){0} + bits;
#if defined(WITH_AVX2) && defined(__AVX512BF16__) && LANES == 16
    return (vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)pairs, (__m512bh)pair);
#else
    sum += (vec)(pairs & 0xffff0000) * (vec)(pair & 0xffff0000);
    return sum + (vec)(pairs << 16) * (vec)(pair << 16);
#endif
}

/* Each even lane becomes the pair of itself and the next. */
INLINE vec pair_neighbours(vec x) {
    typedef uint64_t wide __attribute__((vector_size(4 * LANES)));
    wide halves = (wide)round_to_bfloat16(x);
    return (vec)(halves | halves >> 16);
}

/* Whether 16-bit integers are multiplied and summed in pairs by one instruction. -DFIXED_POINT
 * has it done by several elsewhere, for tests. */
#if defined(WITH_AVX2) && LANES == 16 && defined(__AVX512VNNI__)
#define ADD_INTEGER_PRODUCTS "vpdpwssd %2, %1, %0"
#elif defined(WITH_AVX2) && LANES == 8 && defined(__AVXVNNI__) && !defined(__AVX512F__)
#define ADD_INTEGER_PRODUCTS "%{vex%} vpdpwssd %2, %1, %0"
#endif
#if !defined(FIXED_POINT) && defined(ADD_INTEGER_PRODUCTS)
#define FIXED_POINT 1
#elif !defined(FIXED_POINT)
#define FIXED_POINT 0
#endif

/* Each 32 bits get the two numbers, rounded to 16-bit integers. */
INLINE vec pair_integers(vec first, vec second) {
    return (vec)(((uvec)(first + ROUNDER) & 0xffff) | (uvec)(second + ROUNDER) << 16);
}

/* The 32-bit integers of `sum`, plus the dot products of x's pairs with the pair at `scalar`. */
INLINE vec add_integer_products(vec sum, vec x, const float *scalar) {
    uint32_t bits;
    memcpy(&bits, scalar, sizeof bits);
    uvec pairs = (uvec)x, pair = (uvec){0} + bits;
#ifdef ADD_INTEGER_PRODUCTS /* With the intrinsic, GCC keeps a tile's sums in memory. */
    __asm__(ADD_INTEGER_PRODUCTS : "+v"(sum) : "v"(pairs), "v"(pair));
    return sum;
#else
    ivec firsts = ((ivec)(pairs << 16) >> 16) * ((ivec)(pair << 16) >> 16);
    ivec seconds = ((ivec)pairs >> 16) * ((ivec)pair >> 16);
    return (vec)((uvec)sum + (uvec)firsts + (uvec)seconds);
#endif
}

INLINE hvec round_to_float16(vec x) {
#if defined(WITH_AVX2) && LANES == 8
    return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(WITH_AVX2) && defined(__AVX512F__)
    return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uvec bits = (uvec)x & 0x7fffffff;
    vec magnitude = (vec)bits;
    uvec normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Beside 0.5, a float's last place is worth float16's smallest subnormal. */
    uvec subnormal = (uvec)(magnitude + 0.5f) - (uvec)splat(0.5f);
    vec result = choose(magnitude < 0x1p-14f, (vec)subnormal, (vec)normal);
    result = choose(magnitude >= 65520.0f, (vec)((uvec){0} + 0x7c00), result);
    result = choose(x != x, (vec)((uvec){0} + 0x7e00), result);
    return __builtin_convertvector((uvec)result | ((uvec)x >> 16 & 0x8000), hvec);
#endif
}

/* It saturates at 448. */
INLINE uvec round_to_float8(vec x) {
    uvec bits = (uvec)x & 0x7fffffff;
    vec magnitude = (vec)bits;
    uvec normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    /* Beside 2^14, a float's last place is worth float8's smallest subnormal. */
    uvec subnormal = (uvec)(magnitude + 0x1p14f) - (uvec)splat(0x1p14f);
    vec result = choose(magnitude < 0x1p-6f, (vec)subnormal, (vec)normal);
    result = choose(magnitude >= 448.0f, (vec)((uvec){0} + 0x7e), result);
    result = choose(x != x, (vec)((uvec){0} + 0x7f), result);
    return (uvec)result | ((uvec)x >> 24 & 0x80);
}

INLINE void store_as(enum dtype dtype, void *to, vec x) {
    if (dtype == FLOAT32) {
        store(to, x);
    } else if (dtype == FLOAT8) {
        *(loose_bytes *)to = __builtin_convertvector(round_to_float8(x), loose_bytes);
    } else if (dtype == FLOAT16) {
        *(loose_hvec *)to = round_to_float16(x);
    } else {
        *(loose_hvec *)to = __builtin_convertvector(round_to_bfloat16(x), hvec);
    }
}

/* The same for the first `count` elements, fewer than LANES. The other lanes load as zero. */
INLINE vec load_some_as(enum dtype dtype, const void *from, int count) {
    vec padded = {0};
    memcpy(&padded, from, count * size_of(dtype));
    return load_as(dtype, &padded);
}

INLINE vec load_padded(const float *row, int at, int width) {
    if (at + LANES <= width) return load(row + at);
    return at < width ? load_some_as(FLOAT32, row + at, width - at) : splat(0);
}

INLINE void store_some_as(enum dtype dtype, void *to, vec x, int count) {
    vec padded;
    store_as(dtype, &padded, x);
    memcpy(to, &padded, count * size_of(dtype));
}

/* Stores at `row + at` those lanes that fall within the width. */
INLINE void store_within(float *row, int at, int width, vec x) {
    if (at + LANES <= width) store(row + at, x);
    else store_some_as(FLOAT32, row + at, x, width - at);
}

INLINE void prefetch(const void *from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const char *)from + at);
}

INLINE float dot(const float *a, const float *b, int width) {
    vec sums = {0};
    int i = 0;
    for (; i + LANES <= width; i += LANES) sums += load(a + i) * load(b + i);
    if (i < width) sums += load_padded(a, i, width) * load_padded(b, i, width);
    return sum_lanes(sums);
}

INLINE void set_float_mode(uint64_t mode) {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(mode);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
#endif
}

/* Makes this thread treat subnormals as zero, since many CPUs take a hundred cycles over each.
 * It returns the mode to go back to. */
INLINE uint64_t flush_subnormals(void) {
    uint64_t mode = 0;
#if defined(__x86_64__)
    mode = __builtin_ia32_stmxcsr();
    set_float_mode(mode | 0x8040); /* FTZ and DAZ */
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    set_float_mode(mode | 1 << 24); /* FZ */
#endif
    return mode;
}

/* Tells the core that this thread is spinning. */
INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
