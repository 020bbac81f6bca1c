/* Products with quantised weights.
 *
 * A strip of weights is unpacked into registers once and stays there while all the rows of a block
 * pass by, so one loop serves any batch. Inputs are rounded to int8 with a scale for each strip,
 * except before FP8. A row's result does not depend on the rows beside it.
 */
#include "quantised.h"

#include "pool.h"
#include "project.h"

#define BLOCK_ROWS 64 /* whose totals stay in L1 */
#define PREFETCH_BYTES 4096
#define ROWS_STAGED_AT_ONCE 4
#define HALVES (REGISTERS / 16) /* of a strip, that the registers hold at once */
#define ROWS_AT_ONCE 2          /* so that no multiplier waits for its last sum */
#define FLOAT_ROWS_AT_ONCE 4

/* A strip of one row's inputs, before integer codes or FP4. */
struct rounded {
    int8_t values[STRIP];
    float scale;
    int32_t start[2];     /* of each span's dot product, which takes away the codes' excess */
    float negated_sum[2]; /* of each span's inputs, which its minimum multiplies */
};

/* The same before FP8. In pairs, the even items hold them. */
struct unrounded {
    float values[STRIP];
};

struct product {
    const struct project *operation;
    const struct step *step;
    int rows, block_rows;
};

INLINE size_t staged_bytes(enum code code) {
    return code == FP8 ? sizeof(struct unrounded) : sizeof(struct rounded);
}

/* A block has all the rows of one strip, then those of the next. */
static struct place place_in(const struct matrix *matrix, struct block block, int index) {
    size_t bytes = staged_bytes(matrix->format.code);
    return (struct place){.start = block.staged + index * bytes, .apart = block.rows * bytes};
}

INLINE struct block block_of(const struct product *product, int index) {
    const struct matrix *matrix = &product->operation->matrix;
    size_t row_bytes = matrix->padded_inputs / STRIP * staged_bytes(matrix->format.code);
    int first = index * product->block_rows;
    return (struct block){
        .staged = (char *)product->step->staged + first * row_bytes,
        .first = first,
        .rows = min_int(product->block_rows, product->rows - first),
    };
}

/* Lane i is the largest magnitude in strip i, unless that has a NaN. */
INLINE vec peaks_of(const struct unrounded x[LANES]) {
    vec tree[2 * LANES]; /* as in sum_each */
    for (int strip = 0; strip < LANES; strip++) {
        vec peak = splat(0x1p-100f); /* whose inverse is finite */
        UNROLL for (int i = 0; i < STRIP; i += LANES)
            peak = larger((vec)((ivec)load(x[strip].values + i) & INT32_MAX), peak);
        tree[LANES + strip] = peak;
    }
    UNROLL for (int i = LANES - 1; i > 0; i--) {
        vec left = tree[2 * i], right = tree[2 * i + 1];
        tree[i] = larger(even_lanes(left, right), odd_lanes(left, right));
    }
    return tree[1];
}

/* The first `count` of LANES strips, which take a lane each wherever a strip has one number. */
static void round_strips(const struct unrounded x[LANES], int count, const struct format *format,
                         struct rounded *restrict to, size_t apart) {
    const vec peaks = peaks_of(x), inverses = 127 / peaks;
    vec halves[2][LANES];
    ROLLED for (int strip = 0; strip < LANES; strip++) {
        vec sums[2] = {0};
        UNROLL for (int i = 0; i < STRIP; i += LANES) {
            vec shifted = load(x[strip].values + i) * inverses[strip] + ROUNDER;
            if (strip < count) store_low_bytes(to[strip * apart].values + i, (ivec)shifted);
            sums[2 * i / STRIP] += shifted - ROUNDER;
        }
        halves[0][strip] = sums[0];
        halves[1][strip] = sums[1];
    }
    vec sums[2] = {sum_each(halves[0]), sum_each(halves[1])}, whole = sums[0] + sums[1];
    if (spans_in_strip(format) == 1) sums[0] = whole;
    /* A strip with NaN or infinity sums to NaN, which its scale then passes on to every output. */
    const vec scales = peaks * (1.0f / 127) + whole * 0.0f;
    ivec starts[2];
    for (int span = 0; span < 2; span++) {
        vec start = choose(whole == whole, sums[span] * (float)-excess(format), splat(0));
        starts[span] = __builtin_convertvector(start, ivec);
        sums[span] *= -scales;
    }
    ROLLED for (int strip = 0; strip < count; strip++, to += apart) {
        to->scale = scales[strip];
        for (int span = 0; span < 2; span++) {
            to->start[span] = starts[span][strip];
            to->negated_sum[span] = sums[span][strip];
        }
    }
}

static void stage_row(const struct project *operation, int row, struct place place) {
    const struct matrix *matrix = &operation->matrix;
    const float *from = row_of(operation->x, row), *norm = operation->norm.weight;
    const int width = operation->x->width, strips = matrix->padded_inputs / STRIP;
    const int paired = matrix->format.code == FP8 && in_pairs(matrix->dtype);
    const float scale = norm ? inverse_rms(from, width, operation->norm.epsilon) : 1;
    for (int first = 0; first < strips; first += LANES) {
        _Alignas(vec) struct unrounded some[LANES];
        ROLLED for (int i = 0; i < LANES * STRIP; i += LANES) {
            vec x = load_padded(from, first * STRIP + i, width);
            if (norm) x = x * scale * load_padded(norm, first * STRIP + i, width);
            store((float *)some + i, paired ? pair_neighbours(x) : x);
        }
        int count = min_int(LANES, strips - first);
        char *to = place.start + first * place.apart;
        if (matrix->format.code == FP8) {
            ROLLED for (int i = 0; i < count; i++)
                *(struct unrounded *)(to + i * place.apart) = some[i];
        } else {
            size_t apart = place.apart / sizeof(struct rounded);
            round_strips(some, count, &matrix->format, (struct rounded *)to, apart);
        }
    }
}

static void stage_task(const void *argument, int task, int thread) {
    const struct product *product = argument;
    const struct project *operation = product->operation;
    int end = min_int((task + 1) * ROWS_STAGED_AT_ONCE, product->rows);
    for (int row = task * ROWS_STAGED_AT_ONCE; row < end; row++) {
        const struct block block = block_of(product, row / product->block_rows);
        stage_row(operation, row, place_in(&operation->matrix, block, row - block.first));
    }
}

/* The constants that a loop is compiled for. */
struct shape {
    enum code code;
    int spans;
    int rows; /* at once */
};

/* A strip of one panel. */
struct strip {
    const char *codes;
    struct scaling spans[2];
    int has_minimum;
};

/* Call it between the loads: a whole strip's fetches in a burst cost a tenth of the bandwidth. */
INLINE void fetch_ahead_of(const char *weights) { __builtin_prefetch(weights + PREFETCH_BYTES); }

/* The halves of a strip that fit in registers. */
struct unpacked {
    int first_half;
    uvec quads[HALVES][QUADS];
};

INLINE struct unpacked unpack_halves(const struct strip *strip, enum code code, int first_half) {
    struct unpacked unpacked = {.first_half = first_half};
    UNROLL for (int h = 0; h < HALVES; h++) {
        const char *codes = strip->codes + (first_half + h) * half_strip_bytes(code);
        UNROLL for (int q = 0; q < QUADS; q++) {
            size_t step = half_strip_bytes(code) / QUADS, line = q * step / CACHE_LINE * CACHE_LINE;
            if (q * step - line < step) fetch_ahead_of(codes + line);
            unpacked.quads[h][q] = (uvec)in_register((vec)unpack(code, codes, q));
        }
    }
    return unpacked;
}

/* Each row has two totals, for the halves of the panel. */
INLINE void add_rounded(vec *restrict totals, const struct strip *strip,
                        const struct unpacked *unpacked, const struct rounded *x,
                        struct shape shape) {
    const int bits = unpacked_bits(shape.code), rows = shape.rows, quads = QUADS / shape.spans;
    const int count = min_int(quads_at_once(bits), quads);
    UNROLL for (int span = 0; span < shape.spans; span++) {
        ivec sums[ROWS_AT_ONCE][HALVES];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int h = 0; h < HALVES; h++) sums[r][h] = (ivec){0} + x[r].start[span];
        UNROLL for (int q = span * quads; q < (span + 1) * quads; q += count)
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int h = 0; h < HALVES; h++)
                    sums[r][h] =
                        add_quads(sums[r][h], unpacked->quads[h], x[r].values, q, count, bits);
        const struct scaling *scaling = &strip->spans[span];
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int h = 0; h < HALVES; h++) {
                const int half = unpacked->first_half + h;
                vec sum = __builtin_convertvector(sums[r][h], vec) * x[r].scale;
                vec *total = &totals[2 * r + half];
                *total = multiply_add(sum, scaling->scale[half], *total);
            }
        }
        if (!strip->has_minimum) continue;
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int h = 0; h < HALVES; h++) {
                const int half = unpacked->first_half + h;
                vec sum = splat(x[r].negated_sum[span]), *total = &totals[2 * r + half];
                *total = multiply_add(sum, scaling->minimum[half], *total);
            }
        }
    }
}

/* It may take more rows than there are, whose totals nobody reads. */
INLINE void multiply_rounded(vec *restrict totals, const struct strip *strip,
                             const struct rounded *x, int rows, struct shape shape) {
    UNROLL for (int half = 0; half < 2; half += HALVES) {
        struct unpacked unpacked = unpack_halves(strip, shape.code, half);
        ROLLED for (int r = 0; r < rows; r += shape.rows)
            add_rounded(totals + 2 * r, strip, &unpacked, x + r, shape);
    }
}

/* In pairs, only the even vectors are written. */
INLINE void widen_float8(const char *codes, int paired, vec to[2 * STRIP]) {
    ROLLED for (int i = 0; i < 2 * STRIP; i += 2) {
        fetch_ahead_of(codes + i * LANES);
        vec first = load_shrunk_float8(codes + i * LANES);
        vec second = load_shrunk_float8(codes + (i + 1) * LANES);
        to[i] = paired ? (vec)((uvec)first >> 16 | (uvec)second) : first;
        if (!paired) to[i + 1] = second;
    }
}

/* It scales every half of a strip's inputs, which suits any span. */
INLINE void add_unrounded(vec *restrict totals, const struct strip *strip, const vec *widened,
                          const struct unrounded *x, int rows, int spans, int paired) {
    ROLLED for (int first = 0; first < STRIP; first += STRIP / 2) {
        vec sums[FLOAT_ROWS_AT_ONCE][2];
        UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
        UNROLL for (int i = 0; i < STRIP / 2; i += 1 + paired) {
            UNROLL for (int h = 0; h < 2; h++) {
                vec weights = in_register(widened[h * STRIP + first + i]);
                UNROLL for (int r = 0; r < rows; r++)
                    sums[r][h] = add_product(paired, sums[r][h], weights, x[r].values + first + i);
            }
        }
        UNROLL for (int h = 0; h < 2; h++) {
            vec scale = strip->spans[first * spans / STRIP].scale[h] * FLOAT8_SHRINKAGE;
            UNROLL for (int r = 0; r < rows; r++)
                totals[2 * r + h] = multiply_add(sums[r][h], scale, totals[2 * r + h]);
        }
    }
}

INLINE void multiply_unrounded(vec *restrict totals, const struct strip *strip,
                               const struct unrounded *x, int rows, int spans, int paired) {
    vec widened[2 * STRIP];
    widen_float8(strip->codes, paired, widened);
    int r = 0;
    ROLLED for (; r + FLOAT_ROWS_AT_ONCE <= rows; r += FLOAT_ROWS_AT_ONCE)
        add_unrounded(totals + 2 * r, strip, widened, x + r, FLOAT_ROWS_AT_ONCE, spans, paired);
    ROLLED for (; r < rows; r++)
        add_unrounded(totals + 2 * r, strip, widened, x + r, 1, spans, paired);
}

INLINE void multiply_strips(vec *restrict totals, const struct matrix *matrix, int panel,
                            struct block block, struct shape shape) {
    const struct format format = matrix->format;
    const enum code code = shape.code;
    const int rows = shape.rows == 1 ? 1 : block.rows, span = STRIP / shape.spans;
    struct reader reader = reader_of(matrix, panel);
    const char *end = reader.next + matrix->panel_bytes;
    for (const void *x = block.staged; reader.next < end; x += rows * staged_bytes(code)) {
        fetch_ahead_of(reader.next);
        struct strip strip = {.has_minimum = code != FP4 && format.offset != NO_OFFSET};
        strip.spans[0] = read_span(&reader, &format, code, span);
        if (shape.spans == 2) strip.spans[1] = read_span(&reader, &format, code, span);
        strip.codes = read_codes(&reader, code);
        if (code != FP8) {
            multiply_rounded(totals, &strip, x, rows, shape);
        } else if (in_pairs(matrix->dtype)) {
            multiply_unrounded(totals, &strip, x, rows, shape.spans, 1);
        } else {
            multiply_unrounded(totals, &strip, x, rows, shape.spans, 0);
        }
    }
}

INLINE void multiply_as(enum code code, vec *restrict totals, const struct matrix *matrix,
                        int panel, struct block block) {
    const int spans = spans_in_strip(&matrix->format);
#define SHAPE(spans, rows) \
    multiply_strips(totals, matrix, panel, block, (struct shape){code, spans, rows})
    if (code == FP8) SHAPE(spans, FLOAT_ROWS_AT_ONCE);
    else if (block.rows == 1 && spans == 1) SHAPE(1, 1);
    else if (block.rows == 1) SHAPE(2, 1);
    else if (spans == 1) SHAPE(1, ROWS_AT_ONCE);
    else SHAPE(2, ROWS_AT_ONCE);
#undef SHAPE
}

/* A function for each code, since the compiler is slow and wastes registers in one for all. */
#define KERNEL(code)                                                                          \
    static void multiply_##code(vec *restrict totals, const struct matrix *matrix, int panel, \
                                struct block block) {                                         \
        multiply_as(code, totals, matrix, panel, block);                                      \
    }
KERNEL(INT4) KERNEL(INT5) KERNEL(INT6) KERNEL(INT8) KERNEL(FP4) KERNEL(FP8)

static void (*const kernels[])(vec *restrict, const struct matrix *, int, struct block) = {
    [INT4] = multiply_INT4, [INT5] = multiply_INT5, [INT6] = multiply_INT6,
    [INT8] = multiply_INT8, [FP4] = multiply_FP4,   [FP8] = multiply_FP8,
};

static void multiply_block(const struct project *product, struct block block, int panel,
                           int panels) {
    const struct project operation = *product;
    for (const int end = panel + panels; panel < end; panel++) {
        vec totals[2 * BLOCK_ROWS];
        memset(totals, 0, 2 * round_up(block.rows, ROWS_AT_ONCE) * sizeof(vec));
        kernels[product->matrix.format.code](totals, &product->matrix, panel, block);
        for (int r = 0; r < block.rows; r++)
            finish(&operation, block.first + r, panel, totals[2 * r], totals[2 * r + 1]);
    }
}

struct method quantised_method(const struct matrix *matrix) {
    return (struct method){
        .block_rows = BLOCK_ROWS,
        .rows_at_once = matrix->format.code == FP8 ? FLOAT_ROWS_AT_ONCE : ROWS_AT_ONCE,
        .slices = matrix->padded_inputs / STRIP,
        .slice_bytes = staged_bytes(matrix->format.code),
        .place_in = place_in,
        .stage = stage_row,
        .multiply = multiply_block,
    };
}

static void multiply_task(const void *argument, int task, int thread) {
    const struct product *product = argument;
    const struct project *operation = product->operation;
    const int panel_count = operation->matrix.panel_count;
    multiply_block(operation, block_of(product, task / panel_count), task % panel_count, 1);
}

void project_quantised(const struct project *operation, const struct step *step, int rows) {
    int blocks = divide_up(rows, BLOCK_ROWS);
    int block_rows = round_up(divide_up(rows, blocks), ROWS_AT_ONCE);
    struct product product = {
        .operation = operation, .step = step, .rows = rows, .block_rows = block_rows,
    };
    parallel_for(stage_task, &product, divide_up(rows, ROWS_STAGED_AT_ONCE));
    parallel_for(multiply_task, &product, blocks * operation->matrix.panel_count);
}
