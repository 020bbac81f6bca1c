/* What products with plain weights and with quantised ones share, and what experts use of them. */
#pragma once

#include "operations.h"

#define MIN_TASKS_PER_THREAD 4
#define CLAMPED_LIMIT 7.0f
#define CLAMPED_SLOPE 1.702f

/* Consecutive rows of a product, whose staged inputs stay in the cache while panels pass by. */
struct block {
    char *staged;
    int first, rows;
};

/* Where a row is staged. It is cut into slices, and those of other rows may lie between them. */
struct place {
    char *start;
    size_t apart;
};

/* The stages of a product with one kind of matrix. */
struct method {
    int block_rows; /* at most. A block takes no more room than one row beyond so many. */
    int rows_at_once;
    int slices; /* of a row */
    size_t slice_bytes;
    /* Of the row that comes `index` rows after the block's first. */
    struct place (*place_in)(const struct matrix *matrix, struct block block, int index);
    void (*stage)(const struct project *product, int row, struct place place);
    void (*multiply)(const struct project *product, struct block block, int panel, int panels);
};

struct method plain_method(const struct matrix *matrix);
struct method quantised_method(const struct matrix *matrix);

/* The `most`, or a half or a quarter of it if the threads would be short of tasks. */
INLINE int panels_per_task(int most, int panel_count, int threads) {
    int panels = most;
    while (panels > 1 && panel_count / panels < MIN_TASKS_PER_THREAD * threads) panels /= 2;
    return panels;
}

/* NaN stays NaN. */
INLINE vec at_most(vec x, float limit) { return -larger(splat(-limit), -x); }

INLINE vec gated(enum activation activation, vec gate, vec up) {
    if (activation != CLAMPED) return (activation == GELU ? gelu(gate) : silu(gate)) * up;
    gate = at_most(gate, CLAMPED_LIMIT);
    up = larger(splat(-CLAMPED_LIMIT), at_most(up, CLAMPED_LIMIT));
    return times_sigmoid(gate, gate * CLAMPED_SLOPE) * (up + 1.0f);
}

/* Writes a row's sums for the two halves of a panel, through the bias, gate and residual. */
INLINE void finish(const struct project *operation, int row, int panel, vec low, vec high) {
    const struct matrix *matrix = &operation->matrix;
    int column = operation->first_column + panel * (matrix->gated ? LANES : PANEL);
    float *out = row_of(operation->out, row) + column;
    if (matrix->bias) {
        low += load(matrix->bias + panel * PANEL);
        high += load(matrix->bias + panel * PANEL + LANES);
    }
    if (matrix->gated) {
        low = gated(operation->activation, low, high);
    } else {
        store(out + LANES, operation->accumulate ? load(out + LANES) + high : high);
    }
    store(out, operation->accumulate ? load(out) + low : low);
}

void project_quantised(const struct project *operation, const struct step *step, int rows);
void dequantise_row(const struct matrix *table, int row, float factor, int width, float *to);
