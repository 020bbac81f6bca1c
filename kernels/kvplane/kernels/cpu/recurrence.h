/* What a recurrent layer's convolution and its memory share. Above all, where a state is. */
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

/* A tile of one vector may reach past the end of a line. */
INLINE vec load_column(const float *line, int at, int size, int vectors) {
    return vectors > 1 ? load(line + at) : load_padded(line, at, size);
}

INLINE void store_column(float *line, int at, int size, int vectors, vec x) {
    if (vectors > 1) store(line + at, x);
    else store_within(line, at, size, x);
}

/* Leaves in x each token's queries, keys, values, steps and strengths, ready for the memory. */
void convolve(const struct recur *operation, const struct step *step);
