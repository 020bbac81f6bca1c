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
#define MAX_HEAD_SIZE 256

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

struct heads {
    int32_t query, kv, size;
};

struct norm {
    const float *weight; /* NULL if there is no norm */
    float epsilon;
};

enum kind { EMBED, ROTATIONS, PROJECT, ADD, ATTEND, KEEP_SAMPLED };
enum activation { SILU, GELU };

/* operations.py says what each kind computes, and from which of these fields. */
struct operation {
    int32_t kind;
    const struct buffer *x, *out, *rotations;
    struct matrix matrix;
    struct norm norm, key_norm; /* in attention, `norm` is that of the queries */
    const float *frequencies;
    float scale, cache_scales[2];
    int32_t first_id, first_column, accumulate, activation, layer, group, window;
    struct heads heads;
};

struct step {
    const int32_t *token_ids, *positions, *entries, *row_offsets, *table_offsets;
    const int32_t *block_tables, *sampled;
    int32_t tokens, rows, groups, samples;
    void *cache; /* [layer of a group][keys, values][block][KV head][slot][head size] */
    int32_t cache_dtype, cache_blocks, block_size;
    float *staged;         /* room for any product's input, padded to whole tiles and chunks */
    int32_t *task_offsets; /* room for rows + 1 */
    void *workspaces;      /* attention_workspace_bytes() for each thread */
};

/* What the tasks of one operation share. */
struct job {
    const struct operation *operation;
    const struct step *step;
};

INLINE float *row_of(const struct buffer *buffer, int row) {
    return buffer->data + (size_t)row * buffer->stride;
}

INLINE int rows_in(const struct step *step, const struct buffer *buffer) {
    return buffer->sampled_only ? step->samples : step->tokens;
}

/* The keys of one KV head in one slot of the cache, or its values. */
INLINE char *cached(const struct job *job, int values, int block, int kv_head, int slot) {
    const struct step *step = job->step;
    const struct heads *heads = &job->operation->heads;
    size_t index = (size_t)(2 * job->operation->layer + values) * step->cache_blocks + block;
    index = (index * heads->kv + kv_head) * step->block_size + slot;
    return (char *)step->cache + index * heads->size * size_of(step->cache_dtype);
}

float inverse_rms(const float *row, int width, float epsilon);
void normalise(float *row, int width, const struct norm *norm);

void embed(const struct job *job);
void project(const struct job *job);
void add(const struct job *job);
void compute_rotations(const struct job *job);
void rotate_and_cache(const struct job *job);
void attend(const struct job *job);

/* Call this before the first step. It returns the number of threads, which is then fixed. */
EXPORT int start_threads(int wanted);
EXPORT void pack_quantised(const struct matrix *matrix, const struct planes *planes);
EXPORT void run_step(const struct operation *operations, int count, const struct step *step);
EXPORT size_t attention_workspace_bytes(void);
