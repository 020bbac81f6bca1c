/* A step as the C back end sees it. abi.py mirrors these structures, field for field. */
#pragma once

#include "vector.h"

#define EXPORT __attribute__((visibility("default")))

/* A matrix is packed in panels of PANEL rows. A panel stores, for each input in turn, the PANEL
 * weights that multiply it, so a product reads it front to back. In bfloat16, weights i and
 * i + LANES share a 32-bit word, and a shift and a mask widen them. With PAIRS, a word holds
 * instead one row's weights for two inputs in turn. A gated panel holds LANES rows of the gate,
 * then the same rows of the matrix that it gates. quantised.h describes quantised panels. */
#define PANEL (2 * LANES)
#define INPUT_CHUNK 16 /* a packed matrix pads its inputs to a multiple of this */
#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)
#define MAX_HEAD_SIZE 512
#define AXES 3 /* of a rotary position */

struct buffer {
    float *data;
    int32_t width;
    int32_t stride; /* the width, padded to whole panels */
    int32_t sampled_only;
};

enum code { PLAIN, INT4, INT5, INT6, INT8, FP4, FP8 };
enum offset { NO_OFFSET, ZERO_POINT, MINIMUM };

/* As in formats.py, except that a group of the whole row has its length. */
struct format {
    int32_t code, group, scale_dtype, subgroup, offset;
};

struct matrix {
    const void *panels;
    const float *bias; /* in the order of the panels' rows, or NULL */
    int32_t dtype, panel_count, padded_inputs, gated;
    size_t panel_bytes;
    struct format format;
};

enum { CODES, HIGH_BITS, SCALES, MINIMUMS, ZERO_POINTS, SUBSCALES, SUBMINIMUMS, PLANE_COUNT };

/* A quantised weight before it is packed. A plane that its format lacks has no data. */
struct planes {
    struct plane {
        const uint8_t *data;
        size_t row_bytes;
    } each[PLANE_COUNT];
    int32_t outputs;
};

struct norm {
    const float *weight; /* NULL if there is no norm */
    float epsilon;
};

struct step {
    const int32_t *token_ids, *positions, *entries, *row_offsets, *table_offsets;
    const int32_t *block_tables, *sampled, *state_tables, *checkpoints;
    const int32_t *last_seen, (*rotary_positions)[AXES]; /* NULL in a step without images */
    int32_t tokens, rows, groups, samples, state_blocks;
    void *cache; /* pages: [layer of a group][keys, values][block] */
    size_t page_bytes;
    int32_t cache_dtype, cache_layers, cache_blocks, block_size;
    float *staged;         /* room for any product's input, padded to whole tiles and chunks */
    int32_t *task_offsets; /* room for rows + 1 */
    void *workspaces;      /* attention_workspace_bytes() for each thread */
    void *experts_workspace;
};

/* What the tasks of one operation share. */
struct job {
    const void *operation;
    const struct step *step;
};

INLINE float *row_of(const struct buffer *buffer, int row) {
    return buffer->data + (size_t)row * buffer->stride;
}

INLINE int rows_in(const struct step *step, const struct buffer *buffer) {
    return buffer->sampled_only ? step->samples : step->tokens;
}

INLINE int tokens_in(const struct step *step, int row) {
    return step->row_offsets[row + 1] - step->row_offsets[row];
}

/* A block's pages are numbered by layer, with a layer's keys before its values. */
INLINE char *page_of(const struct step *step, int block, int page) {
    return (char *)step->cache + ((size_t)page * step->cache_blocks + block) * step->page_bytes;
}

float inverse_rms(const float *row, int width, float epsilon);
void apply_norm(float *row, int width, const struct norm *norm); /* if it has a weight */

/* Call this before the first step. It returns the number of threads, which is then fixed. */
EXPORT int start_threads(int wanted);
EXPORT void pack_quantised(const struct matrix *matrix, const struct planes *planes);
EXPORT size_t attention_workspace_bytes(void);
