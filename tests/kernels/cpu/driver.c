/* Runs a small layer in every dtype on fixed random numbers, and writes its outputs as floats.
 *
 * Packing and tile shapes follow LANES, so two builds are comparable when their LANES agree.
 */
#include <stdio.h>
#include <stdlib.h>

#include "operations.h"

enum { TOKENS = 81, ROWS = 3, BLOCK = 16, BLOCKS = 18, HIDDEN = 96, QUERY = 4, KV = 2, SIZE = 64 };
enum { QKV = (QUERY + 2 * KV) * SIZE, THREADS = 3, EXPERT_COUNT = 8, INNER = 32 };
enum { STATES = ROWS + 1, STATE_BLOCKS = 4, POOL = BLOCKS + STATES * STATE_BLOCKS };

static void *zeroed(size_t bytes) {
    bytes = round_up(bytes, CACHE_LINE);
    return memset(aligned_alloc(CACHE_LINE, bytes), 0, bytes);
}

static void *random_array(enum dtype dtype, int count, float scale) {
    static uint32_t state = 1;
    char *array = zeroed(count * size_of(dtype));
    for (int i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        float number = (int32_t)state * 0x1p-31f * scale;
        store_some_as(dtype, array + i * size_of(dtype), splat(number), 1);
    }
    return array;
}

static struct matrix matrix(enum dtype dtype, int rows, int inputs, float scale, int gated) {
    void *panels = random_array(dtype, rows * inputs, scale);
    const float *bias = random_array(FLOAT32, rows, 1);
    return (struct matrix){
        .panels = panels, .bias = bias, .dtype = dtype, .panel_count = rows / PANEL,
        .padded_inputs = inputs, .gated = gated, .panel_bytes = PANEL * inputs * size_of(dtype),
    };
}

static struct buffer buffer(int width) {
    return (struct buffer){zeroed(TOKENS * width * sizeof(float)), width, width, 0};
}

static void run_layer(enum dtype dtype, enum dtype cache_dtype) {
    static const int32_t starts[ROWS] = {0, 90, 23}, row_offsets[] = {0, 70, 71, TOKENS};
    static const int32_t table_offsets[] = {0, 6, 12, BLOCKS};
    int32_t tables[BLOCKS], token_ids[TOKENS], positions[TOKENS], entries[TOKENS], tasks[ROWS + 1];
    for (int i = 0; i < BLOCKS; i++) tables[i] = i * 7 % BLOCKS;
    for (int row = 0; row < ROWS; row++) {
        for (int token = row_offsets[row]; token < row_offsets[row + 1]; token++) {
            token_ids[token] = token * 5 % 64;
            positions[token] = starts[row] + token - row_offsets[row];
            entries[token] = table_offsets[row] + positions[token] / BLOCK;
        }
    }
    /* Each row has a state, in blocks after those of KV. The first leaves a checkpoint too. */
    int32_t states[STATES * STATE_BLOCKS], checkpoints[TOKENS];
    for (int i = 0; i < STATES * STATE_BLOCKS; i++) states[i] = POOL - 1 - i;
    for (int token = 0; token < TOKENS; token++) checkpoints[token] = token == 40 ? ROWS : -1;
    struct step step = {
        .state_tables = states, .checkpoints = checkpoints, .state_blocks = STATE_BLOCKS,
        .token_ids = token_ids, .positions = positions, .entries = entries,
        .row_offsets = row_offsets, .table_offsets = table_offsets, .block_tables = tables,
        .tokens = TOKENS, .rows = ROWS, .groups = 1,
        .page_bytes = KV * BLOCK * SIZE * size_of(cache_dtype),
        .cache_dtype = cache_dtype, .cache_layers = 1, .cache_blocks = POOL, .block_size = BLOCK,
        .staged = zeroed((TOKENS + TILE_ROWS) * QKV * sizeof(float)), .task_offsets = tasks,
        .workspaces = zeroed(THREADS * attention_workspace_bytes()),
    };
    step.cache = random_array(cache_dtype, 2 * POOL * KV * BLOCK * SIZE, 1);
    for (int block = BLOCKS; block < POOL; block++)
        for (int page = 0; page < 2; page++) {
            const float *state = random_array(FLOAT32, step.page_bytes / sizeof(float), 0.1f);
            memcpy(page_of(&step, block, page), state, step.page_bytes);
        }

    struct buffer hidden = buffer(HIDDEN), qkv = buffer(QKV), rotations = buffer(SIZE);
    struct buffer attended = buffer(QUERY * SIZE), branch = buffer(HIDDEN);
    struct norm norm = {random_array(FLOAT32, HIDDEN, 2), 1e-5f};
    const float *frequencies = random_array(FLOAT32, SIZE / 2, 1);
    struct matrix table = matrix(dtype, 64, HIDDEN, 1, 0);
    struct matrix to_qkv = matrix(dtype, QKV, HIDDEN, 0.2f, 0);
    struct matrix gated = matrix(dtype, 2 * HIDDEN, QUERY * SIZE, 0.2f, 1);
    struct project make_qkv = {&hidden, &qkv, to_qkv, .norm = norm};
    struct attend plain = {
        &qkv, &attended, &rotations, {QUERY, KV, SIZE}, .scale = 0.125f, .cache_scales = {1, 1},
    };
    struct attend with_all = {
        &qkv, &attended, &rotations, {QUERY, KV, SIZE}, norm, norm, norm, .sinks = norm.weight,
        .scale = 0.05f, .cache_scales = {0.5f, 2}, .window = 20,
    };
    struct matrix gate_up[EXPERT_COUNT], down[EXPERT_COUNT];
    for (int i = 0; i < EXPERT_COUNT; i++) {
        gate_up[i] = matrix(dtype, 2 * INNER, HIDDEN, 0.1f, 1);
        down[i] = matrix(dtype, HIDDEN, INNER, 0.1f, 0);
    }
    /* They are given, since a product's rounding could settle a near tie either way. */
    struct buffer logits = buffer(EXPERT_COUNT);
    logits.data = random_array(FLOAT32, TOKENS * EXPERT_COUNT, 2);
    struct experts mixture = {
        &hidden, &logits, &hidden, gate_up, down, .routing = {.chosen = 3, .groups = 1},
        .norm = norm, .count = EXPERT_COUNT, .inner_width = INNER, .accumulate = 1,
        .activation = CLAMPED,
    };
    step.experts_workspace = zeroed(experts_workspace_bytes(&mixture, TOKENS));
    enum { KEY = 10, VALUE = HIDDEN / 2, TAPS = 4, CHANNELS = 2 * KEY + HIDDEN };
    static const float rates[] = {-0.05f, -1};
    struct recur delta = {
        .x = &qkv, .out = &branch, .rule = DELTA, .rate = rates, .step_bias = norm.weight,
        .filters = random_array(FLOAT32, TAPS * CHANNELS, 0.5f),
        .filter_bias = random_array(FLOAT32, CHANNELS, 0.5f),
        .key_heads = 1, .value_heads = 2, .key_size = KEY, .value_size = VALUE, .taps = TAPS,
        .channels = CHANNELS,
    };
    struct recur mamba = delta;
    mamba.rule = MAMBA;
    mamba.skip = norm.weight;
    mamba.first_line = 30;
    struct operation operations[] = {
        {EMBED, &(struct embed){&hidden, table, .scale = 1}},
        {ROTATIONS, &(struct rotations){&rotations, frequencies, .scale = 1}},
        {PROJECT, &make_qkv},
        {RECUR, &delta},
        {ADD, &(struct add){&branch, &hidden, .norm = {0}}},
        {PROJECT, &make_qkv},
        {RECUR, &mamba},
        {SCALE, &(struct scale){&branch, .factor = 0.05f}},
        {ADD, &(struct add){&branch, &hidden, .norm = {0}}},
        {PROJECT, &make_qkv},
        {ATTEND, &plain},
        {PROJECT, &(struct project){&attended, &hidden, gated, .accumulate = 1}},
        {PROJECT, &make_qkv},
        {ATTEND, &with_all},
        {PROJECT, &(struct project){&attended, &branch, gated, .activation = GELU}},
        {GATE, &(struct gate){&hidden, &branch, SIGMOID}},
        {SCALE, &(struct scale){&branch, .factor = 2, .cap = 3}},
        {NORMALISE, &(struct normalise){&branch, .norm = norm, .size = HIDDEN / 2}},
        {ADD, &(struct add){&branch, &hidden, norm}},
        {EXPERTS, &mixture},
    };
    run_step(operations, sizeof operations / sizeof *operations, &step);
    fwrite(hidden.data, sizeof(float), TOKENS * HIDDEN, stdout);
}

int main(void) {
    start_threads(THREADS);
    run_layer(FLOAT32, FLOAT32);
    run_layer(BFLOAT16, BFLOAT16);
    run_layer(FLOAT16, FLOAT16);
    run_layer(FLOAT32, FLOAT8);
}
