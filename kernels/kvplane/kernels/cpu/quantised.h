/* How quantised weights lie in a panel, and how they are read. formats.py says what they mean.
 *
 * A panel is one stream of strips, each for STRIP inputs. A strip is one span, or two if a scale
 * may change in its middle. It holds, with an item for each of the PANEL rows in turn:
 *
 *   for each span:
 *     if a group begins there: scales, then minimums, or zero points less the middle code
 *     if a subgroup does: subscales, then subminimums
 *   for each half of the panel: as many vectors of codes as a code has bits
 *
 * A lane of those vectors belongs to one row. With 8 bits, vector i holds quad i. Narrower fields
 * share the bytes: a vector holds two quads of the lowest 4 bits, and after those, four quads of 2
 * higher bits or eight of 1. FP8 is not in quads: vector after vector has the inputs in turn.
 */
#pragma once

#include "bytes.h"
#include "step.h"

#define STRIP 32
#define QUADS (STRIP / 4)
#define EACH_BYTE 0x01010101u

INLINE int stored_bits(enum code code) {
    return code == INT5 ? 5 : code == INT6 ? 6 : code == INT4 || code == FP4 ? 4 : 8;
}

INLINE int unpacked_bits(enum code code) { return code == FP4 ? 5 : stored_bits(code); }
INLINE int middle_code(enum code code) { return 1 << (unpacked_bits(code) - 1); }
INLINE size_t half_strip_bytes(enum code code) { return stored_bits(code) * sizeof(uvec); }

INLINE int spans_in_strip(const struct format *format) {
    return format->group % STRIP || format->subgroup % STRIP ? 2 : 1;
}

/* A weight is scale * (its unpacked byte - excess) - minimum, with those of its span. */
INLINE int excess(const struct format *format) {
    int flipped = format->code == INT8 && SIGNED_BYTES ? 128 : 0;
    return (format->offset == MINIMUM ? 0 : middle_code(format->code)) - flipped;
}

/* For each half of the panel. */
struct scaling {
    vec scale[2], minimum[2];
};

struct reader {
    const char *next;
    int left_in_group, left_in_subgroup; /* inputs */
    struct scaling group, span;
};

INLINE struct reader reader_of(const struct matrix *matrix, int panel) {
    return (struct reader){.next = (const char *)matrix->panels + panel * matrix->panel_bytes};
}

INLINE void read_floats(struct reader *reader, enum dtype dtype, vec items[2]) {
    UNROLL for (int half = 0; half < 2; half++)
        items[half] = load_as(dtype, reader->next + half * LANES * size_of(dtype));
    reader->next += PANEL * size_of(dtype);
}

INLINE void read_scales(struct reader *reader, enum dtype dtype, vec items[2]) {
    if (dtype == FLOAT16) {
        read_floats(reader, FLOAT16, items);
    } else if (dtype == BFLOAT16) {
        read_floats(reader, BFLOAT16, items);
    } else {
        read_floats(reader, FLOAT32, items);
    }
}

INLINE void read_multiples(struct reader *reader, int in_float8, const vec of[2], vec items[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        const char *bytes = reader->next + half * LANES;
        items[half] = of[half] * (in_float8 ? load_as(FLOAT8, bytes) : load_int8(bytes));
    }
    reader->next += PANEL;
}

/* `code` is the format's, as a constant. */
INLINE struct scaling read_span(struct reader *reader, const struct format *format, enum code code,
                                int inputs) {
    const int is_float = code == FP4 || code == FP8;
    struct scaling *group = &reader->group, *span = &reader->span;
    if (reader->left_in_group == 0) {
        reader->left_in_group = format->group;
        read_scales(reader, format->scale_dtype, group->scale);
        UNROLL for (int half = 0; half < 2; half++) {
            if (code == FP4) group->scale[half] *= 0.5f;
            span->scale[half] = group->scale[half];
        }
        if (!is_float && format->offset == MINIMUM)
            read_scales(reader, format->scale_dtype, group->minimum);
        if (!is_float && format->offset == ZERO_POINT)
            read_multiples(reader, 0, group->scale, span->minimum);
    }
    reader->left_in_group -= inputs;
    if (format->subgroup) {
        if (reader->left_in_subgroup == 0) {
            reader->left_in_subgroup = format->subgroup;
            read_multiples(reader, is_float, group->scale, span->scale);
            if (!is_float && format->offset == MINIMUM)
                read_multiples(reader, 0, group->minimum, span->minimum);
        }
        reader->left_in_subgroup -= inputs;
    }
    return *span;
}

INLINE const char *read_codes(struct reader *reader, enum code code) {
    const char *codes = reader->next;
    reader->next += 2 * half_strip_bytes(code);
    return codes;
}

/* A byte for each weight of a quad, from the codes of half a strip. */
INLINE uvec unpack(enum code code, const char *codes, int quad) {
    /* Twice FP4's values, which makes them whole, plus the middle of 5 bits. */
    static const uint8_t fp4[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    const loose_uvec *vectors = (const loose_uvec *)codes;
    if (code == INT8) return vectors[quad];
    uvec low = vectors[quad / 2] >> quad % 2 * 4 & 15 * EACH_BYTE;
    if (code == INT4) return low;
    if (code == FP4) return look_up(fp4, low);
    int bits = stored_bits(code) - 4, shift = quad * bits % 8;
    uvec high = vectors[4 + quad * bits / 8];
    high = shift < 4 ? high << (4 - shift) : high >> (shift - 4);
    return low | (high & ((1 << bits) - 1) * 16 * EACH_BYTE);
}
