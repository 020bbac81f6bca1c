/* Attention for a row's one new token, or for that and a short draft. Memory bounds it, so it reads
 * the cache in place, and asks for the lines of the next chunk as it goes through this one. In a
 * burst, the requests would wait for each other, and memory would then idle during the arithmetic.
 *
 * A key that a query does not see weighs 0 and changes nothing. So a token has the same bits in a
 * draft as in a step of its own.
 */
#include <math.h>

#include "attention.h"

#define DECODE_KEYS 32
/* A tile has the sums of some heads in registers, for 4 keys or 4 vectors of the values. */
#define TILE_HEADS (REGISTERS == 32 ? 4 : 2)
#define TILE_WIDTH 4

struct pass {
    const struct chunk *chunk, *next;
    int first_key;    /* the chunk's position */
    uint32_t fetched; /* a bit for each key of the next chunk that this tile asks for */
    int size;         /* in whole vectors */
    struct decoding_head *heads;
    vec weights[TILE_HEADS][DECODE_KEYS / LANES]; /* first the scores */
};

INLINE void score(struct pass *pass, enum dtype dtype, int heads) {
    const size_t vector_bytes = LANES * size_of(dtype);
    for (int first = 0; first < pass->chunk->count; first += LANES) {
        vec products[TILE_HEADS][LANES];
        for (int key = 0; key < LANES; key += TILE_WIDTH) {
            const char *const *keys = pass->chunk->keys + first + key;
            const char *const *next = pass->next->keys + first + key;
            vec sums[TILE_HEADS][TILE_WIDTH];
            UNROLL for (int h = 0; h < heads; h++)
                UNROLL for (int k = 0; k < TILE_WIDTH; k++) sums[h][k] = splat(0);
            const uint32_t fetched = pass->fetched >> (first + key);
            for (int v = 0; v < pass->size; v++) {
                if (v * vector_bytes % CACHE_LINE == 0)
                    UNROLL for (int k = 0; k < TILE_WIDTH; k++)
                        if (fetched >> k & 1) __builtin_prefetch(next[k] + v * vector_bytes);
                UNROLL for (int k = 0; k < TILE_WIDTH; k++) {
                    vec x = in_register(load_as(dtype, keys[k] + v * vector_bytes));
                    UNROLL for (int h = 0; h < heads; h++)
                        sums[h][k] = multiply_add(pass->heads[h].query[v], x, sums[h][k]);
                }
            }
            UNROLL for (int h = 0; h < heads; h++)
                UNROLL for (int k = 0; k < TILE_WIDTH; k++) products[h][key + k] = sums[h][k];
        }
        for (int h = 0; h < heads; h++) pass->weights[h][first / LANES] = sum_each(products[h]);
    }
}

/* Turns scores into weights. It returns what the sums so far must be multiplied by. */
static vec soften(struct decoding_head *head, vec *weights, int first_key) {
    const int vectors = DECODE_KEYS / LANES;
    if (first_key < head->first_seen || first_key + DECODE_KEYS - 1 > head->last_seen)
        for (int v = 0; v < vectors; v++) {
            ivec keys = lane_numbers() + first_key + v * LANES;
            ivec hidden = (keys < head->first_seen) | (keys > head->last_seen);
            weights[v] = choose(hidden, splat(-INFINITY), weights[v]);
        }
    vec peak = head->peak;
    for (int v = 0; v < vectors; v++) peak = larger(weights[v], peak);
    peak = largest_lane(peak);
    vec keep = power_of_two(head->peak - peak);
    head->peak = peak;
    head->total *= keep;
    for (int v = 0; v < vectors; v++) head->total += weights[v] = power_of_two(weights[v] - peak);
    return keep;
}

INLINE void add_values(const struct pass *pass, const vec *keep, int first, enum dtype dtype,
                       int heads, int vectors) {
    const size_t vector_bytes = LANES * size_of(dtype), offset = first * vector_bytes;
    vec sums[TILE_HEADS][TILE_WIDTH];
    UNROLL for (int h = 0; h < heads; h++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[h][v] = pass->heads[h].sums[first + v] * keep[h];
    for (int k = 0; k < pass->chunk->count; k++) {
        if (pass->fetched >> k & 1)
            UNROLL for (size_t at = 0; at < vectors * vector_bytes; at += CACHE_LINE)
                __builtin_prefetch(pass->next->values[k] + offset + at);
        UNROLL for (int v = 0; v < vectors; v++) {
            vec x = in_register(load_as(dtype, pass->chunk->values[k] + offset + v * vector_bytes));
            UNROLL for (int h = 0; h < heads; h++) {
                vec weight = splat(((const float *)pass->weights[h])[k]);
                sums[h][v] = multiply_add(x, weight, sums[h][v]);
            }
        }
    }
    UNROLL for (int h = 0; h < heads; h++)
        UNROLL for (int v = 0; v < vectors; v++) pass->heads[h].sums[first + v] = sums[h][v];
}

INLINE void update_tile(struct pass *pass, enum dtype dtype, int heads) {
    score(pass, dtype, heads);
    vec keep[TILE_HEADS];
    for (int h = 0; h < heads; h++)
        keep[h] = soften(&pass->heads[h], pass->weights[h], pass->first_key);
    int v = 0;
    for (; v + TILE_WIDTH <= pass->size; v += TILE_WIDTH)
        add_values(pass, keep, v, dtype, heads, TILE_WIDTH);
    for (; v < pass->size; v++) add_values(pass, keep, v, dtype, heads, 1);
}

INLINE void update_heads_as(struct pass *pass, enum dtype dtype, int heads) {
    switch (heads) {
    case 1: update_tile(pass, dtype, 1); break;
    case 2: update_tile(pass, dtype, 2); break;
#if TILE_HEADS == 4
    case 3: update_tile(pass, dtype, 3); break;
    case 4: update_tile(pass, dtype, 4); break;
#endif
    }
}

static void update_heads(struct pass *pass, enum dtype dtype, int heads) {
    switch (dtype) {
    case FLOAT32: update_heads_as(pass, FLOAT32, heads); break;
    case BFLOAT16: update_heads_as(pass, BFLOAT16, heads); break;
    case FLOAT16: update_heads_as(pass, FLOAT16, heads); break;
    case FLOAT8: update_heads_as(pass, FLOAT8, heads); break;
    }
}

/* Each tile of heads widens the cache anew, which must then be quick. */
static int reads_in_place(const struct task *task) {
    if (task->size % LANES) return 0;
    return task->queries <= TILE_HEADS || widens_quickly(task->step->cache_dtype);
}

/* Points a chunk at a copy of itself in float32, whose heads are whole vectors. */
static void move_to_workspace(const struct task *task, struct chunk *chunk) {
    int slots = round_up(chunk->count, LANES), size = padded_size(task->size);
    widen(task, chunk->keys, slots, task->space->keys);
    widen(task, chunk->values, slots, task->space->values);
    for (int k = 0; k < slots; k++) {
        chunk->keys[k] = (const char *)(task->space->keys + k * size);
        chunk->values[k] = (const char *)(task->space->values + k * size);
    }
}

static void start_head(const struct task *task, struct decoding_head *head, int query) {
    const float *from = head_of(task, task->operation->qkv, query);
    for (int d = 0; d < task->size; d += LANES) {
        head->query[d / LANES] = load_padded(from, d, task->size) * task->scale;
        head->sums[d / LANES] = splat(0);
    }
    head->peak = splat(sink_of(task, query));
    head->total = (vec){1};
    head->first_seen = first_seen(task, position_of(task, query));
    head->last_seen = last_seen_by(task, query);
}

static void finish_head(const struct task *task, const struct decoding_head *head, int query) {
    float *out = head_of(task, task->operation->out, query);
    float inverse = task->value_scale / sum_lanes(head->total);
    for (int d = 0; d < task->size; d += LANES)
        store_within(out, d, task->size, head->sums[d / LANES] * inverse);
}

/* Chunks begin at the same positions for any task, so a key always meets the same lane. */
static void locate_chunk(const struct task *task, int first, int start, int context,
                         struct chunk *chunk) {
    const int lead = max_int(0, start - first);
    locate(task, first + lead, min_int(first + DECODE_KEYS, context), lead, chunk);
}

/* A bit for every `tiles`-th key. */
static uint32_t share_of_keys(int tiles) {
    uint32_t share = 0;
    for (int key = 0; key < DECODE_KEYS; key += tiles) share |= 1u << key;
    return share;
}

void decode(const struct task *task) {
    struct decoding_head *heads = task->space->heads;
    for (int q = 0; q < task->queries; q++) start_head(task, &heads[q], task->first_query + q);
    const int start = heads[0].first_seen, context = heads[task->queries - 1].last_seen + 1;
    const int in_place = reads_in_place(task), tiles = divide_up(task->queries, TILE_HEADS);
    const enum dtype dtype = in_place ? (enum dtype)task->step->cache_dtype : FLOAT32;
    const uint32_t share = share_of_keys(tiles);
    struct chunk chunks[2] = {0};
    struct pass pass = {
        .size = divide_up(task->size, LANES),
        .first_key = start / DECODE_KEYS * DECODE_KEYS,
    };
    locate_chunk(task, pass.first_key, start, context, &chunks[0]);
    for (int turn = 0; pass.first_key < context; pass.first_key += DECODE_KEYS, turn ^= 1) {
        const int end = pass.first_key + DECODE_KEYS;
        if (end < context) locate_chunk(task, end, start, context, &chunks[!turn]);
        if (!in_place) move_to_workspace(task, &chunks[turn]);
        pass.chunk = &chunks[turn];
        pass.next = &chunks[!turn];
        for (int tile = 0, q = 0; tile < tiles; tile++) {
            const int count = divide_up(task->queries - q, tiles - tile);
            pass.heads = heads + q;
            pass.fetched = share << tile;
            update_heads(&pass, dtype, count);
            q += count;
        }
    }
    for (int q = 0; q < task->queries; q++) finish_head(task, &heads[q], task->first_query + q);
}
