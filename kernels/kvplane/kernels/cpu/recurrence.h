/* What a recurrent layer's convolution and its memory share: where a state is in the pool. */
#pragma once

#include "operations.h"

#define NO_CHECKPOINT (-1)

/* Consecutive floats of a state, up to the end of their page. That is also the end of a line. */
struct run {
    float *data;
    int count;
};

/* `item` counts floats from the layer's first line. */
INLINE struct run run_at(const struct recur *operation, const struct step *step, int table,
                         int item) {
    const int line = operation->value_size, pages = 2 * step->cache_layers;
    const int per_page = step->page_bytes / sizeof(float) / line * line;
    const int64_t in_state = (int64_t)operation->first_line * line + item;
    const int page = in_state / per_page, in_page = in_state % per_page;
    const int block = step->state_tables[(size_t)table * step->state_blocks + page / pages];
    return (struct run){(float *)page_of(step, block, page % pages) + in_page, per_page - in_page};
}

INLINE int begins_request(const struct step *step, int row) {
    return step->positions[step->row_offsets[row]] == 0;
}

/* Leaves in x each token's queries, keys, values, steps and strengths, ready for the memory. */
void convolve(const struct recur *operation, const struct step *step);
