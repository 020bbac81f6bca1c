/* Products with quantised weights.
 *
 * A strip of weights is unpacked into registers once and stays there while all the rows of a block
 * pass by, so one loop serves any batch. Inputs are rounded to int8 with a scale for each strip,
 * except before FP8. A row's result does not depend on the rows beside it.
 */
#include "quantised.h"

#include "pool.h"
#include "project.h"

#ifndef BLOCK_ROWS
#define BLOCK_ROWS 64 /* whose totals stay in L1 */
#endif
#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 4096
#endif
#define ROWS_STAGED_AT_ONCE 4
#define FLOAT_ROWS_AT_ONCE 4
#define HALVES (REGISTERS / 16) /* of a strip, that the registers hold at once */
#ifndef ROWS_AT_ONCE
#define ROWS_AT_ONCE 4 /* so that no multiplier waits for its last sum */
#endif

/* A strip of one row's inputs, before integer codes or FP4. */
struct rounded {
    int8_t values[STRIP];
    float scale;
    int32_t start[2]; /* of each span's dot product, which takes away the codes' excess */
    float sum[2];     /* of each span's inputs, which its minimum multiplies */
};

/* The same before FP8. In pairs, the even items hold them. */
struct unrounded {
    float values[STRIP];
};

struct product {
    struct job job;
    int rows, blocks;
};

/* Some rows' inputs, strip after strip. */
struct block {
    char *staged;
    int first, rows;
};

INLINE size_t staged_bytes(enum code code) {
    return code == FP8 ? sizeof(struct unrounded) : sizeof(struct rounded);
}

/* Blocks share the rows evenly. */
INLINE struct block block_of(const struct product *product, int index) {
    const struct matrix *matrix = &product->job.operation->matrix;
    size_t row_bytes = matrix->padded_inputs / STRIP * staged_bytes(matrix->format.code);
    int size = divide_up(product->rows, product->blocks), first = index * size;
    return (struct block){
        .staged = (char *)product->job.step->staged + first * row_bytes,
        .first = first,
        .rows = min_int(size, product->rows - first),
    };
}

INLINE void round_strip(const float x[STRIP], int spans, int excess, struct rounded *to) {
    /* Compared as integers, NaN is the largest. It or infinity then spoils the scale. */
    union { float value; int32_t bits; } peak = {0x1p-100f}, each;
    for (int i = 0; i < STRIP; i++) {
        each.value = x[i];
        peak.bits = max_int(peak.bits, each.bits & 0x7fffffff);
    }
    const float inverse = 127 / peak.value, scale = peak.value * (1.0f / 127);
    int8_t values[STRIP];
    for (int i = 0; i < STRIP; i++) {
        each.value = x[i] * inverse + 0x1.8p23f; /* leaves the nearest integer in the low bits */
        values[i] = (int8_t)each.bits;
    }
    memcpy(to->values, values, STRIP);
    to->scale = scale;
    int sums[2] = {0};
    for (int half = 0; half < 2; half++)
        ROLLED for (int i = 0; i < STRIP / 2; i++) sums[half] += values[half * STRIP / 2 + i];
    if (spans == 1) sums[0] += sums[1];
    for (int span = 0; span < 2; span++) {
        to->start[span] = -excess * sums[span];
        to->sum[span] = scale * sums[span];
    }
}

static void stage_row(const struct product *product, int row) {
    const struct operation *operation = product->job.operation;
    const struct format format = operation->matrix.format;
    const struct block block = block_of(product, row / divide_up(product->rows, product->blocks));
    const float *from = row_of(operation->x, row), *norm = operation->norm.weight;
    const int width = operation->x->width, paired = in_pairs(operation->matrix.dtype);
    const float scale = norm ? inverse_rms(from, width, operation->norm.epsilon) : 1;
    char *to = block.staged + (row - block.first) * staged_bytes(format.code);
    for (int start = 0; start < width; start += STRIP) {
        struct unrounded strip;
        for (int i = 0; i < STRIP; i += LANES) {
            vec x = load_padded(from, start + i, width);
            if (norm) x = x * scale * load_padded(norm, start + i, width);
            store(strip.values + i, format.code == FP8 && paired ? pair_neighbours(x) : x);
        }
        if (format.code == FP8) {
            *(struct unrounded *)to = strip;
        } else {
            round_strip(strip.values, spans_in_strip(&format), excess(&format), (void *)to);
        }
        to += block.rows * staged_bytes(format.code);
    }
}

static void stage_task(const void *argument, int task, int thread) {
    const struct product *product = argument;
    int end = min_int((task + 1) * ROWS_STAGED_AT_ONCE, product->rows);
    for (int row = task * ROWS_STAGED_AT_ONCE; row < end; row++) stage_row(product, row);
}

/* A strip of weights, ready to multiply. */
struct strip {
    const loose_uvec *weights; /* for each half in turn: its quads, or FP8's floats or pairs */
    struct scaling spans[2];
};

/* Adds a strip's product with some rows to their totals, of which each row has two. */
typedef void kernel(vec *restrict totals, const struct strip *strip, const void *staged, int rows);

/* The halves of a strip that fit in registers. */
struct held {
    uvec quads[HALVES][QUADS];
    const struct scaling *spans;
    int first_half;
};

INLINE void add_rounded(vec *restrict totals, const struct held *held, const struct rounded *x,
                        int rows, int bits, int spans, int has_minimum) {
    const int quads = QUADS / spans, at_once = min_int(quads_at_once(bits), quads);
    UNROLL for (int span = 0; span < spans; span++) {
        ivec sums[ROWS_AT_ONCE][HALVES];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int h = 0; h < HALVES; h++) sums[r][h] = (ivec){0} + x[r].start[span];
        UNROLL for (int q = span * quads; q < (span + 1) * quads; q += at_once)
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int h = 0; h < HALVES; h++)
                    sums[r][h] = add_quads(sums[r][h], held->quads[h], x[r].values, q, at_once, bits);
        const struct scaling *scaling = &held->spans[span];
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int h = 0; h < HALVES; h++) {
                int half = held->first_half + h;
                vec sum = __builtin_convertvector(sums[r][h], vec) * x[r].scale;
                vec total = totals[2 * r + half] + sum * scaling->scale[half];
                if (has_minimum) total -= scaling->minimum[half] * x[r].sum[span];
                totals[2 * r + half] = total;
            }
        }
    }
}

INLINE void multiply_rounded(vec *restrict totals, const struct strip *strip,
                             const struct rounded *x, int rows, int bits, int spans,
                             int has_minimum) {
    ROLLED for (int half = 0; half < 2; half += HALVES) {
        struct held held = {.spans = strip->spans, .first_half = half};
        UNROLL for (int h = 0; h < HALVES; h++)
            UNROLL for (int q = 0; q < QUADS; q++)
                held.quads[h][q] = (uvec)in_register((vec)strip->weights[(half + h) * QUADS + q]);
        int r = 0;
        ROLLED for (; ROWS_AT_ONCE > 1 && r + ROWS_AT_ONCE <= rows; r += ROWS_AT_ONCE)
            add_rounded(totals + 2 * r, &held, x + r, ROWS_AT_ONCE, bits, spans, has_minimum);
        ROLLED for (; r < rows; r++)
            add_rounded(totals + 2 * r, &held, x + r, 1, bits, spans, has_minimum);
    }
}

#define KERNEL(bits, spans, has_minimum)                                                 \
    static void multiply_##bits##_##spans##_##has_minimum(                               \
        vec *restrict totals, const struct strip *strip, const void *staged, int rows) { \
        multiply_rounded(totals, strip, staged, rows, bits, spans, has_minimum);         \
    }
#define NAME(bits, spans, has_minimum) multiply_##bits##_##spans##_##has_minimum,
#define EACH_SCALING(DO, bits) DO(bits, 1, 0) DO(bits, 1, 1) DO(bits, 2, 0) DO(bits, 2, 1)
#if defined(WITH_VNNI) || defined(WITH_SDOT) /* Narrow codes are then no quicker. */
#define EACH_KERNEL(DO) EACH_SCALING(DO, 8)
#define WIDTH_INDEX(bits) 0
#else
#define EACH_KERNEL(DO) EACH_SCALING(DO, 4) EACH_SCALING(DO, 6) EACH_SCALING(DO, 8)
#define WIDTH_INDEX(bits) (((bits) - 3) / 2)
#endif
EACH_KERNEL(KERNEL)

static kernel *integer_kernel(const struct format *format) {
    static kernel *const kernels[] = {EACH_KERNEL(NAME)};
    int width = WIDTH_INDEX(unpacked_bits(format->code));
    return kernels[4 * width + 2 * (spans_in_strip(format) - 1) + (format->offset != NO_OFFSET)];
}

/* It scales every half strip, which suits any span. */
INLINE void add_unrounded(vec *restrict totals, const struct strip *strip,
                          const struct unrounded *x, int rows, int paired) {
    ROLLED for (int span = 0; span < 2; span++) {
        vec sums[FLOAT_ROWS_AT_ONCE][2];
        UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
        UNROLL for (int i = 0; i < STRIP / 2; i += 1 + paired) {
            int input = span * STRIP / 2 + i;
            UNROLL for (int h = 0; h < 2; h++) {
                vec weights = in_register((vec)strip->weights[h * STRIP + input]);
                UNROLL for (int r = 0; r < rows; r++)
                    sums[r][h] = add_product(paired, sums[r][h], weights, x[r].values + input);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int h = 0; h < 2; h++)
                totals[2 * r + h] += sums[r][h] * strip->spans[span].scale[h];
    }
}

INLINE void multiply_unrounded(vec *restrict totals, const struct strip *strip,
                               const struct unrounded *x, int rows, int paired) {
    int r = 0;
    ROLLED for (; r + FLOAT_ROWS_AT_ONCE <= rows; r += FLOAT_ROWS_AT_ONCE)
        add_unrounded(totals + 2 * r, strip, x + r, FLOAT_ROWS_AT_ONCE, paired);
    ROLLED for (; r < rows; r++) add_unrounded(totals + 2 * r, strip, x + r, 1, paired);
}

/* In pairs, only the even vectors are written. */
INLINE void widen_float8(const char *codes, int paired, uvec *to) {
    ROLLED for (int i = 0; i < 2 * STRIP; i += 2) {
        vec first = load_shrunk_float8(codes + i * LANES);
        vec second = load_shrunk_float8(codes + (i + 1) * LANES);
        to[i] = paired ? (uvec)first >> 16 | (uvec)second : (uvec)first;
        if (!paired) to[i + 1] = (uvec)second;
    }
}

INLINE void multiply_panel(vec *restrict totals, const struct matrix *matrix, int panel,
                           struct block block, enum code code) {
    const struct format format = matrix->format;
    const int spans = spans_in_strip(&format), paired = in_pairs(matrix->dtype);
    kernel *multiply = integer_kernel(&format);
    struct reader reader = reader_of(matrix, panel);
    uvec unpacked[2 * STRIP];
    struct strip strip = {.weights = (const loose_uvec *)unpacked};
    const char *x = block.staged, *end = reader.next + matrix->panel_bytes;
    for (; reader.next < end; x += block.rows * staged_bytes(code)) {
        UNROLL for (size_t at = 0; at <= 2 * half_strip_bytes(code); at += CACHE_LINE)
            __builtin_prefetch(reader.next + PREFETCH_BYTES + at);
        strip.spans[0] = read_span(&reader, &format, code, STRIP / spans);
        if (spans == 2) strip.spans[1] = read_span(&reader, &format, code, STRIP / spans);
        const char *codes = read_codes(&reader, code);
        if (code == FP8) {
            UNROLL for (int h = 0; h < 2; h++) {
                strip.spans[1].scale[h] = strip.spans[spans - 1].scale[h] * FLOAT8_SHRINKAGE;
                strip.spans[0].scale[h] *= FLOAT8_SHRINKAGE;
            }
            if (paired) {
                widen_float8(codes, 1, unpacked);
                multiply_unrounded(totals, &strip, (const void *)x, block.rows, 1);
            } else {
                widen_float8(codes, 0, unpacked);
                multiply_unrounded(totals, &strip, (const void *)x, block.rows, 0);
            }
            continue;
        }
        if (code == INT8) {
            strip.weights = (const loose_uvec *)codes;
        } else {
            UNROLL for (int i = 0; i < 2 * QUADS; i++)
                unpacked[i] = unpack(code, codes + i / QUADS * half_strip_bytes(code), i % QUADS);
        }
        multiply(totals, &strip, x, block.rows);
    }
}

static void multiply_task(const void *argument, int task, int thread) {
    const struct product *product = argument;
    const struct operation *operation = product->job.operation;
    const struct matrix *matrix = &operation->matrix;
    const struct block block = block_of(product, task / matrix->panel_count);
    const int panel = task % matrix->panel_count;
    vec totals[2 * BLOCK_ROWS];
    memset(totals, 0, 2 * block.rows * sizeof(vec));
#define CODE(code) case code: multiply_panel(totals, matrix, panel, block, code); break
    switch (matrix->format.code) {
        CODE(INT4); CODE(INT5); CODE(INT6); CODE(INT8); CODE(FP4); CODE(FP8);
    }
#undef CODE
    for (int r = 0; r < block.rows; r++)
        finish(operation, block.first + r, panel, totals[2 * r], totals[2 * r + 1]);
}

void project_quantised(const struct job *job, int rows) {
    struct product product = {.job = *job, .rows = rows, .blocks = divide_up(rows, BLOCK_ROWS)};
    parallel_for(stage_task, &product, divide_up(rows, ROWS_STAGED_AT_ONCE));
    parallel_for(multiply_task, &product, product.blocks * job->operation->matrix.panel_count);
}
