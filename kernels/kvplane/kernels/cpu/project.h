/* What products with plain weights and with quantised ones share. */
#pragma once

#include "operations.h"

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
        low = (operation->activation == GELU ? gelu(low) : silu(low)) * high;
    } else {
        store(out + LANES, operation->accumulate ? load(out + LANES) + high : high);
    }
    store(out, operation->accumulate ? load(out) + low : low);
}

void project_quantised(const struct project *operation, const struct step *step, int rows);
void dequantise_row(const struct matrix *table, int row, float factor, int width, float *to);
