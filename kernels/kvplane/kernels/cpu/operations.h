/* The operations, whose meaning is in operations.py. abi.py mirrors them, field for field. */
#pragma once

#include "step.h"

enum activation { SILU, GELU, SIGMOID, CLAMPED };

struct embed {
    const struct buffer *out;
    struct matrix table;
    float scale;
    int32_t first_id;
};

struct rotations {
    const struct buffer *out;
    const float *frequencies;
    const int32_t *axes; /* or NULL */
    float scale;
};

struct project {
    const struct buffer *x, *out;
    struct matrix matrix;
    struct norm norm;
    int32_t first_column, accumulate, activation;
};

struct add {
    const struct buffer *x, *out;
    struct norm norm;
};

struct gate {
    const struct buffer *gate, *out;
    int32_t activation;
};

struct scale {
    const struct buffer *out;
    float factor, cap;
};

struct mean_square {
    const struct buffer *x, *out;
    int32_t size;
};

struct normalise {
    const struct buffer *out, *mean_square; /* which may be NULL */
    struct norm norm;
    int32_t size;
};

struct routing {
    int32_t chosen, sigmoid, renormalise, groups, chosen_groups;
};

struct experts {
    const struct buffer *x, *logits, *out;
    const struct matrix *gate_up, *down; /* `count` of each */
    const float *choice_bias, *scales;   /* or NULL */
    struct routing routing;
    struct norm norm;
    int32_t count, inner_width, accumulate, activation;
};

struct heads {
    int32_t query, kv, size;
};

struct attend {
    const struct buffer *qkv, *out, *rotations; /* which may be NULL */
    struct heads heads;
    struct norm query_norm, key_norm, value_norm;
    const float *sinks; /* or NULL */
    float scale, cache_scales[2];
    int32_t layer, group, window, borrows, page_column, bidirectional;
};

enum rule { DELTA, MAMBA };

struct recur {
    const struct buffer *x, *out;
    const float *filters, *filter_bias, *rate, *step_bias, *skip; /* which may be NULL */
    int32_t rule, key_heads, value_heads, key_size, value_size, taps, channels, first_line;
};

struct keep_sampled {
    const struct buffer *x, *out;
};

enum kind {
    EMBED,
    ROTATIONS,
    PROJECT,
    ADD,
    GATE,
    SCALE,
    MEAN_SQUARE,
    NORMALISE,
    EXPERTS,
    ATTEND,
    RECUR,
    KEEP_SAMPLED,
};

struct operation {
    int32_t kind;
    const void *fields; /* the structure that is named after the kind */
};

void embed(const struct embed *operation, const struct step *step);
void compute_rotations(const struct rotations *operation, const struct step *step);
void project(const struct project *operation, const struct step *step);
void add(const struct add *operation, const struct step *step);
void gate(const struct gate *operation, const struct step *step);
void scale(const struct scale *operation, const struct step *step);
void mean_square(const struct mean_square *operation, const struct step *step);
void normalise(const struct normalise *operation, const struct step *step);
void mix_experts(const struct experts *operation, const struct step *step);
void attend(const struct attend *operation, const struct step *step);
void recur(const struct recur *operation, const struct step *step);
void keep_sampled(const struct keep_sampled *operation, const struct step *step);

EXPORT size_t experts_workspace_bytes(const struct experts *operation, int tokens);
EXPORT void run_step(const struct operation *operations, int count, const struct step *step);
