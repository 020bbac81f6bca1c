/* Moves quantised weights into the panels of quantised.h, and embeddings back out of them. */
#include "pool.h"
#include "quantised.h"

/* A plane's rows for one panel. What lies outside the plane reads as zero. */
struct source {
    const uint8_t *rows[PANEL];
    size_t row_bytes;
};

struct packing {
    const struct matrix *matrix;
    const struct planes *planes;
};

static struct source source_of(const struct packing *packing, struct plane plane, int panel) {
    struct source source = {.row_bytes = plane.row_bytes};
    int gated = packing->matrix->gated, outputs = packing->planes->outputs;
    for (int lane = 0; plane.data && lane < PANEL; lane++) {
        int output = gated ? panel * LANES + lane % LANES : panel * PANEL + lane;
        size_t row = gated && lane >= LANES ? outputs + output : output;
        if (output < outputs) source.rows[lane] = plane.data + row * plane.row_bytes;
    }
    return source;
}

INLINE void copy_from(const struct source *source, int lane, size_t at, size_t bytes, void *to) {
    const uint8_t *row = source->rows[lane];
    if (row && at + bytes <= source->row_bytes) {
        memcpy(to, row + at, bytes);
        return;
    }
    memset(to, 0, bytes);
    if (row && at < source->row_bytes) memcpy(to, row + at, source->row_bytes - at);
}

/* This and the next two return the end of what they wrote. */
static uint8_t *pack_items(uint8_t *to, const struct source *source, int column, size_t bytes) {
    for (int lane = 0; lane < PANEL; lane++) {
        uint8_t *item = to + lane * bytes;
        if (bytes == 1) copy_from(source, lane, column, 1, item);
        if (bytes == 2) copy_from(source, lane, 2 * column, 2, item);
        if (bytes == 4) copy_from(source, lane, 4 * column, 4, item);
    }
    return to + PANEL * bytes;
}

/* The lowest four fields of a word, each in a byte of its own. */
INLINE uvec spread(uvec fields, int bits) {
    fields &= (1u << 4 * bits) - 1;
    fields = (fields | fields << (16 - 2 * bits)) & ((1u << 2 * bits) - 1) * 0x00010001u;
    return (fields | fields << (8 - bits)) & ((1u << bits) - 1) * EACH_BYTE;
}

INLINE uint8_t *pack_fields(uint8_t *to, const struct source *source, int strip, int half, int bits,
                            uint32_t flip) {
    uint32_t words[8][LANES];
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t row[8];
        copy_from(source, half * LANES + lane, (size_t)strip * 4 * bits, 4 * bits, row);
        for (int i = 0; i < bits; i++) words[i][lane] = row[i];
    }
    for (int i = 0; i < bits; i++) {
        uvec word = *(loose_uvec *)words[i], quads = {0};
        for (int quad = 0; quad < 8 / bits; quad++)
            quads |= (bits == 8 ? word : spread(word >> 4 * bits * quad, bits)) << bits * quad;
        ((loose_uvec *)to)[i] = quads ^ flip;
    }
    return to + bits * sizeof(uvec);
}

static uint8_t *pack_codes(uint8_t *to, enum code code, const struct source *codes,
                           const struct source *high_bits, int strip, int half) {
    if (code == FP8) {
        for (int lane = 0; lane < LANES; lane++) {
            uint8_t row[STRIP];
            copy_from(codes, half * LANES + lane, (size_t)strip * STRIP, STRIP, row);
            for (int i = 0; i < STRIP; i++) to[i * LANES + lane] = row[i];
        }
        return to + half_strip_bytes(FP8);
    }
    if (code == INT8) return pack_fields(to, codes, strip, half, 8, SIGNED_BYTES * 128 * EACH_BYTE);
    to = pack_fields(to, codes, strip, half, 4, 0);
    if (code == INT5) to = pack_fields(to, high_bits, strip, half, 1, 0);
    if (code == INT6) to = pack_fields(to, high_bits, strip, half, 2, 0);
    return to;
}

static void pack_panel(const void *argument, int panel, int thread) {
    const struct packing *packing = argument;
    const struct matrix *matrix = packing->matrix;
    const struct format *format = &matrix->format;
    struct source sources[PLANE_COUNT];
    for (int i = 0; i < PLANE_COUNT; i++)
        sources[i] = source_of(packing, packing->planes->each[i], panel);
    size_t scale_bytes = size_of(format->scale_dtype);
    int span = STRIP / spans_in_strip(format);
    uint8_t *to = (uint8_t *)matrix->panels + panel * matrix->panel_bytes;
    for (int input = 0; input < matrix->padded_inputs; input += span) {
        if (input % format->group == 0) {
            int group = input / format->group;
            to = pack_items(to, &sources[SCALES], group, scale_bytes);
            if (format->offset == MINIMUM)
                to = pack_items(to, &sources[MINIMUMS], group, scale_bytes);
            if (format->offset == ZERO_POINT) {
                to = pack_items(to, &sources[ZERO_POINTS], group, 1);
                for (uint8_t *zero = to - PANEL; zero < to; zero++)
                    *zero -= middle_code(format->code);
            }
        }
        if (format->subgroup && input % format->subgroup == 0) {
            int subgroup = input / format->subgroup;
            to = pack_items(to, &sources[SUBSCALES], subgroup, 1);
            if (format->offset == MINIMUM) to = pack_items(to, &sources[SUBMINIMUMS], subgroup, 1);
        }
        if ((input + span) % STRIP) continue;
        for (int half = 0; half < 2; half++)
            to = pack_codes(to, format->code, &sources[CODES], &sources[HIGH_BITS], input / STRIP,
                            half);
    }
}

void pack_quantised(const struct matrix *matrix, const struct planes *planes) {
    pool_acquire();
    parallel_for(pack_panel, &(struct packing){matrix, planes}, matrix->panel_count);
    pool_release();
}

/* A row's values in one strip, before they are scaled. */
static void read_values(const struct format *format, const char *codes, int lane, float *values) {
    if (format->code == FP8) {
        for (int i = 0; i < STRIP; i++) values[i] = load_as(FLOAT8, codes + i * LANES)[lane];
        return;
    }
    ROLLED for (int quad = 0; quad < QUADS; quad++) {
        uint32_t bytes = unpack(format->code, codes, quad)[lane];
        for (int i = 0; i < 4; i++, bytes >>= 8)
            values[4 * quad + i] = (SIGNED_BYTES ? (int8_t)bytes : (uint8_t)bytes) - excess(format);
    }
}

void dequantise_row(const struct matrix *table, int row, float factor, int width, float *to) {
    const struct format *format = &table->format;
    struct reader reader = reader_of(table, row / PANEL);
    int half = row % PANEL / LANES, lane = row % LANES, spans = spans_in_strip(format);
    for (int start = 0; start < width; start += STRIP) {
        float scales[2], minimums[2], values[STRIP];
        ROLLED for (int span = 0; span < spans; span++) {
            struct scaling scaling = read_span(&reader, format, format->code, STRIP / spans);
            scales[span] = scaling.scale[half][lane];
            minimums[span] = scaling.minimum[half][lane];
        }
        const char *codes = read_codes(&reader, format->code);
        read_values(format, codes + half * half_strip_bytes(format->code), lane, values);
        ROLLED for (int i = 0; i < min_int(STRIP, width - start); i++) {
            int span = i * spans / STRIP;
            to[start + i] = (values[i] * scales[span] - minimums[span]) * factor;
        }
    }
}
