/* Dot products of bytes, for each instruction set.
 *
 * A quad is four bytes that share a lane of 32 bits: the codes of one output for four inputs, or
 * those inputs, rounded to lie within 127 of zero. Every instruction set gives the exact sum.
 */
#pragma once

#include "vector.h"

#if defined(WITH_AVX2) && LANES == 16 && defined(__AVX512BW__)
#define X86(intrinsic) _mm512_##intrinsic
typedef __m512i native;
#ifdef __AVX512VNNI__
#define WITH_VNNI _mm512_dpbusd_epi32
#endif
#elif defined(WITH_AVX2) && LANES == 8
#define X86(intrinsic) _mm256_##intrinsic
typedef __m256i native;
#ifdef __AVXVNNI__
#define WITH_VNNI _mm256_dpbusd_avx_epi32
#endif
#elif defined(WITH_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define WITH_SDOT
#endif

#if defined(WITH_VNNI)
#define BYTE_PRODUCTS "VNNI"
#elif defined(WITH_SDOT)
#define BYTE_PRODUCTS "SDOT"
#elif defined(X86)
#define BYTE_PRODUCTS "PMADDUBSW"
#else
#define BYTE_PRODUCTS "widening"
#endif

/* Codes of fewer than 8 bits are unsigned everywhere, but those of 8 only for VNNI. */
#ifdef WITH_VNNI
#define SIGNED_BYTES 0
#else
#define SIGNED_BYTES 1
#endif

typedef int16_t short_vec __attribute__((vector_size(4 * LANES)));

/* LANES signed bytes, as floats. */
INLINE vec load_int8(const void *from) {
#if defined(X86) && LANES == 16
    ivec wide = (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif defined(X86)
    ivec wide = (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#else
    ivec wide = __builtin_convertvector((signed_hvec)load_sign_extended(from), ivec);
#endif
    return __builtin_convertvector(wide, vec);
}

INLINE void store_low_bytes(int8_t *to, ivec x) {
#if defined(X86) && LANES == 16
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((native)x));
#elif defined(X86)
    x &= 255;
    __m128i low = _mm256_castsi256_si128((native)x), high = _mm256_extracti128_si256((native)x, 1);
    __m128i shorts = _mm_packs_epi32(low, high);
    _mm_storel_epi64((void *)to, _mm_packus_epi16(shorts, shorts));
#else
    *(loose_bytes *)to = __builtin_convertvector(x, loose_bytes);
#endif
}

/* Each byte, which is below 16, is replaced by that entry of the table. */
INLINE uvec look_up(const uint8_t table[16], uvec indices) {
#if defined(X86) && LANES == 16
    native entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (uvec)_mm512_shuffle_epi8(entries, (native)indices);
#elif defined(X86)
    native entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (uvec)_mm256_shuffle_epi8(entries, (native)indices);
#elif defined(WITH_NEON)
    return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
    uint8_t *bytes = (uint8_t *)&indices;
    ROLLED for (size_t i = 0; i < sizeof indices; i++) bytes[i] = table[bytes[i]];
    return indices;
#endif
}

INLINE uvec splat_quad(const int8_t *x, int quad) {
    uint32_t bytes;
    memcpy(&bytes, x + 4 * quad, sizeof bytes);
    return (uvec){0} + bytes;
}

#if defined(WITH_VNNI) || defined(WITH_SDOT)

INLINE int quads_at_once(int bits) { return 1; }

/* sum + codes[i] times the quad i of x, for `count` from `first` on, which is `quads_at_once`. */
INLINE ivec add_quads(ivec sum, const uvec *codes, const int8_t *x, int first, int count,
                      int bits) {
#ifdef WITH_VNNI
    return (ivec)WITH_VNNI((native)sum, (native)codes[first], (native)splat_quad(x, first));
#else
    int8x16_t weights = (int8x16_t)codes[first], quads = vld1q_s8(x + first / 4 * 16);
    switch (first % 4) { /* The lane must be a literal. */
    case 0: return (ivec)vdotq_laneq_s32((int32x4_t)sum, weights, quads, 0);
    case 1: return (ivec)vdotq_laneq_s32((int32x4_t)sum, weights, quads, 1);
    case 2: return (ivec)vdotq_laneq_s32((int32x4_t)sum, weights, quads, 2);
    default: return (ivec)vdotq_laneq_s32((int32x4_t)sum, weights, quads, 3);
    }
#endif
}

#else

/* The products of bytes, summed two by two. */
INLINE short_vec multiply_bytes(uvec codes, uvec x, int bits) {
#if defined(X86)
    /* The instruction wants unsigned codes, and would saturate at 255 times 127. So signed codes
     * hand their signs to x. */
    native weights = (native)codes, inputs = (native)x;
    if (bits < 8) return (short_vec)X86(maddubs_epi16)(weights, inputs);
#if LANES == 16
    inputs = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(weights), (native){0}, inputs);
#else
    inputs = _mm256_sign_epi8(inputs, weights);
#endif
    return (short_vec)X86(maddubs_epi16)(X86(abs_epi8)(weights), inputs);
#elif defined(WITH_NEON)
    int8x16_t weights = (int8x16_t)codes, inputs = (int8x16_t)x;
    int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    return (short_vec)vpaddq_s16(low, vmull_high_s8(weights, inputs));
#else
    short_vec even = ((short_vec)(codes << 8) >> 8) * ((short_vec)(x << 8) >> 8);
    return even + ((short_vec)codes >> 8) * ((short_vec)x >> 8);
#endif
}

INLINE ivec sum_neighbours(short_vec x) {
#if defined(X86)
    return (ivec)X86(madd_epi16)((native)x, X86(set1_epi16)(1));
#elif defined(WITH_NEON)
    return (ivec)vpaddlq_s16((int16x8_t)x);
#else
    return ((ivec)((uvec)x << 16) >> 16) + ((ivec)x >> 16);
#endif
}

/* As many as cannot overflow 16 bits. */
INLINE int quads_at_once(int bits) { return max_int(128 >> bits, 1); }

INLINE ivec add_quads(ivec sum, const uvec *codes, const int8_t *x, int first, int count,
                      int bits) {
    short_vec narrow = {0};
    UNROLL for (int quad = first; quad < first + count; quad++)
        narrow += multiply_bytes(codes[quad], splat_quad(x, quad), bits);
    /* Or GCC would put off the additions, and run out of registers. */
    return (ivec)in_register((vec)(sum + sum_neighbours(narrow)));
}

#endif
