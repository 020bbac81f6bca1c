/* Products with packed matrices, with the norm before them and the bias, gate or residual after.
 *
 * Weights are widened in registers. Every output sums its inputs in the same order whatever the
 * batch, so a row's result does not depend on the rows beside it.
 */
#include "pool.h"
#include "project.h"

#define STAGED_CHUNK (TILE_ROWS * INPUT_CHUNK)
#define BLOCK_BYTES (192 * 1024) /* of staged input, to stay in L2 while the panels pass by */
#define MIN_BLOCK_ROWS 48
#define PREFETCH_BYTES 4096      /* ahead of a lone stream */
#define SHORT_PREFETCH_BYTES 512 /* ahead of each of several */

/* That a tile reads at once. Some CPUs read several streams faster than one, and some slower. */
#ifdef ONE_STREAM
#define MAX_PANELS 1
#else
#define MAX_PANELS 4
#endif

struct product {
    const struct project *operation;
    const struct step *step;
    int rows, tiles, tiles_per_block, panels_per_task, tasks_per_block;
};

/* The PANEL weights that multiply one input, or one pair of them. */
INLINE void load_weights(enum dtype dtype, const char *from, vec weights[2]) {
    if (in_pairs(dtype)) {
        for (int half = 0; half < 2; half++)
            weights[half] = in_register(load((const float *)from + half * LANES));
    } else if (dtype == BFLOAT16) {
        uvec pairs = *(const loose_uvec *)from;
        weights[0] = (vec)(pairs << 16);
        weights[1] = (vec)(pairs & 0xffff0000);
    } else {
        weights[0] = in_register(load_as(dtype, from));
        weights[1] = in_register(load_as(dtype, from + LANES * size_of(dtype)));
    }
}

static void embed_token(const void *argument, int token, int thread) {
    const struct job *job = argument;
    const struct embed *operation = job->operation;
    const struct matrix *table = &operation->table;
    const struct buffer *out = operation->out;
    int64_t id = (int64_t)job->step->token_ids[token] - operation->first_id;
    float *row = row_of(out, token);
    if (id < 0 || id >= table->panel_count * PANEL) { /* The last panel's spare rows are zeros. */
        memset(row, 0, out->width * sizeof(float));
        return;
    }
    if (table->format.code != PLAIN) {
        dequantise_row(table, id, operation->scale, out->width, row);
        return;
    }
    const char *panel = (const char *)table->panels + id / PANEL * table->panel_bytes;
    for (int i = 0; i < out->width; i++) {
        vec weights[2];
        int second = in_pairs(table->dtype) && i % 2;
        load_weights(table->dtype, panel + (i - second) * PANEL * size_of(table->dtype), weights);
        uvec bits = (uvec)weights[id % PANEL / LANES];
        if (in_pairs(table->dtype)) bits = second ? bits & 0xffff0000 : bits << 16;
        row[i] = ((vec)bits)[id % LANES] * operation->scale;
    }
}

void embed(const struct embed *operation, const struct step *step) {
    parallel_for(embed_token, &(struct job){operation, step}, step->tokens);
}

/* Tiles share the rows evenly, since a thin last tile would wait on its own sums. */
INLINE int first_row(int tile, int rows) {
    return (int64_t)tile * rows / divide_up(rows, TILE_ROWS);
}

INLINE size_t tile_bytes(const struct matrix *matrix) {
    return TILE_ROWS * matrix->padded_inputs * sizeof(float);
}

/* A tile's rows are interleaved by chunks, so that one pointer walks them all. */
static struct place place_in(const struct matrix *matrix, struct block block, int index) {
    int tile = ((index + 1) * divide_up(block.rows, TILE_ROWS) - 1) / block.rows;
    float *staged = (float *)(block.staged + tile * tile_bytes(matrix));
    return (struct place){
        .start = (char *)(staged + (index - first_row(tile, block.rows)) * INPUT_CHUNK),
        .apart = STAGED_CHUNK * sizeof(float),
    };
}

static void stage_row(const struct project *operation, int row, struct place place) {
    const float *from = row_of(operation->x, row), *norm = operation->norm.weight;
    const int width = operation->x->width, padded = operation->matrix.padded_inputs;
    const int paired = in_pairs(operation->matrix.dtype);
    const float scale = norm ? inverse_rms(from, width, operation->norm.epsilon) : 1;
    for (int i = 0; i < padded; i += LANES) {
        vec x = load_padded(from, i, width);
        if (norm) x = x * scale * load_padded(norm, i, width);
        float *chunk = (float *)(place.start + i / INPUT_CHUNK * place.apart);
        store(chunk + i % INPUT_CHUNK, paired ? pair_neighbours(x) : x);
    }
}

/* Some rows times some panels. While it runs, it fetches weights that will be needed soon. */
struct tile {
    const struct project *operation;
    const float *staged;
    int row, panel;
    const char *prefetch;
    size_t prefetch_step; /* bytes for each pair of inputs */
};

INLINE void multiply(const struct tile *tile, enum dtype dtype, int rows, int panels) {
    const struct project operation = *tile->operation;
    const size_t input_bytes = PANEL * size_of(dtype), apart = operation.matrix.panel_bytes;
    const size_t prefetch_step = tile->prefetch_step;
    const char *packed = (const char *)operation.matrix.panels + tile->panel * apart;
    const char *prefetch = tile->prefetch, *end = packed + apart;
    const int paired = in_pairs(dtype);
    vec sums[MAX_PANELS][TILE_ROWS][2];
    UNROLL for (int p = 0; p < panels; p++)
        UNROLL for (int r = 0; r < rows; r++) sums[p][r][0] = sums[p][r][1] = splat(0);

    for (const float *x = tile->staged; packed < end; x += STAGED_CHUNK - INPUT_CHUNK) {
        for (const float *chunk_end = x + INPUT_CHUNK; x < chunk_end; x += 2) {
            UNROLL for (int p = 0; p < panels; p++)
                UNROLL for (size_t at = 0; at < 2 * input_bytes; at += CACHE_LINE)
                    __builtin_prefetch(prefetch + p * apart + at);
            UNROLL for (int i = 0; i < 2 - paired; i++) {
                UNROLL for (int p = 0; p < panels; p++) {
                    vec weights[2];
                    load_weights(dtype, packed + p * apart + i * input_bytes, weights);
                    UNROLL for (int r = 0; r < rows; r++) {
                        const float *input = x + r * INPUT_CHUNK + i;
                        sums[p][r][0] = add_product(paired, sums[p][r][0], weights[0], input);
                        sums[p][r][1] = add_product(paired, sums[p][r][1], weights[1], input);
                    }
                }
            }
            packed += 2 * input_bytes;
            prefetch += prefetch_step;
        }
    }

    vec results[MAX_PANELS][TILE_ROWS][2]; /* a copy that may be indexed by a variable */
    UNROLL for (int p = 0; p < panels; p++)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int h = 0; h < 2; h++) results[p][r][h] = sums[p][r][h];
    for (int p = 0; p < panels; p++)
        for (int r = 0; r < rows; r++)
            finish(&operation, tile->row + r, tile->panel + p, results[p][r][0], results[p][r][1]);
}

INLINE void multiply_rows(const struct tile *tile, enum dtype dtype, int rows, int panels) {
#define SHAPE(r, p) case (r) * MAX_PANELS + (p): multiply(tile, dtype, r, p); break
    switch (rows * MAX_PANELS + panels) {
#if MAX_PANELS == 4
        SHAPE(1, 4); SHAPE(1, 2); SHAPE(2, 2);
#endif
        SHAPE(1, 1); SHAPE(2, 1); SHAPE(3, 1); SHAPE(4, 1); SHAPE(5, 1); SHAPE(6, 1);
#if TILE_ROWS == 12
        SHAPE(7, 1); SHAPE(8, 1); SHAPE(9, 1); SHAPE(10, 1); SHAPE(11, 1); SHAPE(12, 1);
#endif
    }
#undef SHAPE
}

static void multiply_tile(const struct tile *tile, int rows, int panels) {
    switch ((enum dtype)tile->operation->matrix.dtype) {
    case FLOAT32: multiply_rows(tile, FLOAT32, rows, panels); break;
    case BFLOAT16: multiply_rows(tile, BFLOAT16, rows, panels); break;
    case FLOAT16: multiply_rows(tile, FLOAT16, rows, panels); break;
    case FLOAT8: __builtin_unreachable(); /* only a cache has this dtype */
    }
}

static void multiply_tiles(const struct project *operation, struct block block, int panel,
                           int panels) {
    const struct matrix *matrix = &operation->matrix;
    int tiles = divide_up(block.rows, TILE_ROWS);
    /* Between them, several tiles fetch the next panel, so memory is busy all the while. */
    size_t bytes = matrix->panel_bytes;
    size_t ahead = tiles > 1 ? bytes : panels > 1 ? SHORT_PREFETCH_BYTES : PREFETCH_BYTES;
    const char *next = (const char *)matrix->panels + panel * bytes + ahead;
    struct tile tile = {
        .operation = operation,
        .panel = panel,
        .prefetch_step = divide_up(2 * PANEL * size_of(matrix->dtype), tiles),
    };
    for (int i = 0; i < tiles; i++) {
        int first = first_row(i, block.rows);
        tile.staged = (const float *)(block.staged + i * tile_bytes(matrix));
        tile.row = block.first + first;
        tile.prefetch = next + bytes / tiles * i;
        multiply_tile(&tile, first_row(i + 1, block.rows) - first, panels);
    }
}

/* One or two rows take several panels at once, which also gives the multipliers more sums. */
INLINE int panels_at_once(int rows) { return rows <= 2 ? divide_up(MAX_PANELS, rows) : 1; }

static void multiply_block(const struct project *operation, struct block block, int panel,
                           int panels) {
    int at_once = panels_at_once(block.rows);
    for (const int end = panel + panels; panel < end; panel += at_once) {
        while (panel + at_once > end) at_once /= 2;
        multiply_tiles(operation, block, panel, at_once);
    }
}

struct method plain_method(const struct matrix *matrix) {
    return (struct method){
        .block_rows = max_int(BLOCK_BYTES / tile_bytes(matrix) * TILE_ROWS, MIN_BLOCK_ROWS),
        .rows_at_once = TILE_ROWS,
        .slices = matrix->padded_inputs / INPUT_CHUNK,
        .slice_bytes = INPUT_CHUNK * sizeof(float),
        .place_in = place_in,
        .stage = stage_row,
        .multiply = multiply_block,
    };
}

static struct block block_of(const struct product *product, int index) {
    int tile = index * product->tiles_per_block;
    int end_tile = min_int(tile + product->tiles_per_block, product->tiles);
    int first = first_row(tile, product->rows);
    size_t offset = tile * tile_bytes(&product->operation->matrix);
    return (struct block){
        .staged = (char *)product->step->staged + offset,
        .first = first,
        .rows = first_row(end_tile, product->rows) - first,
    };
}

static void stage_task(const void *argument, int tile, int thread) {
    const struct product *product = argument;
    const struct project *operation = product->operation;
    const struct block block = block_of(product, tile / product->tiles_per_block);
    const int end = first_row(tile + 1, product->rows);
    for (int row = first_row(tile, product->rows); row < end; row++)
        stage_row(operation, row, place_in(&operation->matrix, block, row - block.first));
}

static void multiply_task(const void *argument, int task, int thread) {
    const struct product *product = argument;
    const struct project *operation = product->operation;
    int panel = task % product->tasks_per_block * product->panels_per_task;
    int panels = min_int(product->panels_per_task, operation->matrix.panel_count - panel);
    multiply_block(operation, block_of(product, task / product->tasks_per_block), panel, panels);
}

void project(const struct project *operation, const struct step *step) {
    const struct matrix *matrix = &operation->matrix;
    int rows = rows_in(step, operation->x);
    if (rows == 0) return;
    if (matrix->format.code != PLAIN) {
        project_quantised(operation, step, rows);
        return;
    }
    int tiles = divide_up(rows, TILE_ROWS);
    int blocks = divide_up(rows, plain_method(matrix).block_rows);
    int panels = panels_per_task(panels_at_once(rows), matrix->panel_count, pool_size());
    struct product product = {
        .operation = operation,
        .step = step,
        .rows = rows,
        .tiles = tiles,
        .tiles_per_block = divide_up(tiles, blocks),
        .panels_per_task = panels,
        .tasks_per_block = divide_up(matrix->panel_count, panels),
    };
    parallel_for(stage_task, &product, tiles);
    parallel_for(multiply_task, &product, blocks * product.tasks_per_block);
}
