/* The memory of a recurrent layer. A task takes one value head through one row's chunk, in place.
 *
 * Each token t adds k_t u_t' to the decayed memory M, where u_t is its news. The tokens go in
 * bursts, and M is read and written once for a whole burst. With d(s, t) the decay from just
 * after token s to just after token t, and M as it was before the burst:
 *
 *     what x recalls after token t = d(-1, t) M'x + the sum over s <= t of d(s, t) (x . k_s) u_s
 *
 * So a burst is two matrix products, of M with its queries and keys and of its keys with its news,
 * and a few dot products. Nothing is divided by a decay, which may well be 0.
 */
#include "recurrence.h"

#include <math.h>

#include "pool.h"

#define BURST 6
/* A tile has so many vectors of the value columns in registers, for each token of a burst. */
#define TILE_VECTORS (REGISTERS / 8)

typedef vec tile_row[TILE_VECTORS];

/* Memory bounds a decode, so it fetches the next head in order, half in each pass over this one. */
struct ahead {
    float *const *line, *const *end;
    int column;
};

struct head {
    const struct recur *operation;
    int number;
    float *const *lines; /* of the memory, by the key's dimension */
    struct ahead ahead;
};

/* Where a head's part of a token is. */
struct token {
    const float *query, *key, *value, *step, *strength;
    float *out;
};

struct burst {
    int tokens;
    const float *probes[2 * BURST]; /* the queries, then the keys */
    struct token each[BURST];
    float kept[BURST];  /* d(-1, t) */
    float fresh[BURST]; /* d(s, the last token) */
    float query_weights[BURST][BURST], key_weights[BURST][BURST]; /* d(s, t) (x . k_s) at [t][s] */
};

static void find_lines(const struct recur *operation, const struct step *step, int table, int head,
                       float **lines) {
    const int count = operation->key_size, size = operation->value_size;
    for (int i = 0; i < count;) {
        const struct run run = run_at(operation, step, table, (head * count + i) * size);
        for (int at = 0; at < run.count && i < count; at += size) lines[i++] = run.data + at;
    }
}

static struct token token_of(const struct head *head, int number) {
    const struct recur *operation = head->operation;
    const int key_width = operation->key_heads * operation->key_size;
    const int key_head = head->number / (operation->value_heads / operation->key_heads);
    const int column = head->number * operation->value_size;
    const float *x = row_of(operation->x, number), *step = x + operation->channels + head->number;
    return (struct token){
        .query = x + key_head * operation->key_size,
        .key = x + key_width + key_head * operation->key_size,
        .value = x + 2 * key_width + column,
        .step = step,
        .strength = operation->rule == DELTA ? step + operation->value_heads : step,
        .out = row_of(operation->out, number) + column,
    };
}

/* Tokens lie too far apart for the hardware to foresee. */
static void fetch_token(const struct head *head, int number) {
    const struct token token = token_of(head, number);
    prefetch(token.query, head->operation->key_size * sizeof(float));
    prefetch(token.key, head->operation->key_size * sizeof(float));
    prefetch(token.value, head->operation->value_size * sizeof(float));
    prefetch(token.out, head->operation->value_size * sizeof(float));
    prefetch(token.step, sizeof(float));
    prefetch(token.strength, sizeof(float));
}

static void plan_burst(const struct head *head, int first_token, int tokens, struct burst *burst) {
    const struct recur *operation = head->operation;
    const int size = operation->key_size;
    burst->tokens = tokens;
    for (int t = 0; t < tokens; t++) {
        const struct token token = burst->each[t] = token_of(head, first_token + t);
        const float decay = expf(operation->rate[head->number] * *token.step);
        burst->probes[t] = token.query;
        burst->probes[tokens + t] = token.key;
        burst->kept[t] = t ? burst->kept[t - 1] * decay : decay;
        for (int s = 0; s <= t; s++) {
            const float fresh = burst->fresh[s] = s < t ? burst->fresh[s] * decay : 1;
            burst->query_weights[t][s] = fresh * dot(token.query, burst->each[s].key, size);
            if (operation->rule == DELTA && s < t)
                burst->key_weights[t][s] = fresh * dot(token.key, burst->each[s].key, size);
        }
    }
}

INLINE void fetch_some(struct ahead *ahead, int size, int vectors) {
    const int floats = max_int(vectors * LANES / 2, CACHE_LINE / sizeof(float));
    if (ahead->line == ahead->end) return;
    prefetch(*ahead->line + ahead->column, floats * sizeof(float));
    if ((ahead->column += floats) < size) return;
    ahead->line++;
    ahead->column = 0;
}

/* recalled[p] = M'probes[p] */
INLINE void recall(struct head *head, const float *const *probes, tile_row *recalled,
                   int column, int count, int vectors) {
    const int lines = head->operation->key_size, size = head->operation->value_size;
    struct ahead ahead = head->ahead;
    tile_row sums[BURST];
    UNROLL for (int p = 0; p < count; p++)
        UNROLL for (int v = 0; v < vectors; v++) sums[p][v] = splat(0);
    for (int i = 0; i < lines; i++) {
        tile_row line;
        UNROLL for (int v = 0; v < vectors; v++)
            line[v] = in_register(load_column(head->lines[i], column + v * LANES, size, vectors));
        UNROLL for (int p = 0; p < count; p++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[p][v] = multiply_add(line[v], splat(probes[p][i]), sums[p][v]);
        fetch_some(&ahead, size, vectors);
    }
    head->ahead = ahead;
    UNROLL for (int p = 0; p < count; p++)
        UNROLL for (int v = 0; v < vectors; v++) recalled[p][v] = sums[p][v];
}

/* Writes the tokens' outputs, and gives their news. */
INLINE void answer(const struct head *head, const struct burst *burst, tile_row *recalled,
                   tile_row *news, int column, int vectors) {
    const struct recur *operation = head->operation;
    const int size = operation->value_size;
    for (int t = 0; t < burst->tokens; t++)
        UNROLL for (int v = 0; v < vectors; v++) {
            vec value = load_column(burst->each[t].value, column + v * LANES, size, vectors);
            vec out = recalled[t][v] * burst->kept[t];
            if (operation->skip) out += value * operation->skip[head->number];
            if (operation->rule == DELTA) {
                value -= recalled[burst->tokens + t][v] * burst->kept[t];
                for (int s = 0; s < t; s++) value -= news[s][v] * burst->key_weights[t][s];
            }
            news[t][v] = value * *burst->each[t].strength;
            for (int s = 0; s <= t; s++) out += news[s][v] * burst->query_weights[t][s];
            store_column(burst->each[t].out, column + v * LANES, size, vectors, out);
        }
}

INLINE void memorise(struct head *head, const struct burst *burst, tile_row *news,
                     int column, int tokens, int vectors) {
    const int lines = head->operation->key_size, size = head->operation->value_size;
    const float kept = burst->kept[tokens - 1], *keys[BURST];
    struct ahead ahead = head->ahead;
    tile_row decayed[BURST];
    UNROLL for (int t = 0; t < tokens; t++) {
        keys[t] = burst->each[t].key;
        UNROLL for (int v = 0; v < vectors; v++) decayed[t][v] = news[t][v] * burst->fresh[t];
    }
    for (int i = 0; i < lines; i++) {
        float *line = head->lines[i];
        tile_row sums;
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] = load_column(line, column + v * LANES, size, vectors) * kept;
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[v] = multiply_add(decayed[t][v], splat(keys[t][i]), sums[v]);
        UNROLL for (int v = 0; v < vectors; v++)
            store_column(line, column + v * LANES, size, vectors, sums[v]);
        fetch_some(&ahead, size, vectors);
    }
    head->ahead = ahead;
}

/* Makes `count` a constant in the call, so that its tile stays in registers. */
#define WITH_CONSTANT(count, call)                        \
    switch (count) {                                      \
    case 1: { const int count = 1; call; } break;         \
    case 2: { const int count = 2; call; } break;         \
    case 3: { const int count = 3; call; } break;         \
    case 4: { const int count = 4; call; } break;         \
    case 5: { const int count = 5; call; } break;         \
    case BURST: { const int count = BURST; call; } break; \
    }

INLINE void advance_tile(struct head *head, const struct burst *burst, int column,
                         int vectors) {
    const int tokens = burst->tokens, probes = head->operation->rule == DELTA ? 2 * tokens : tokens;
    tile_row recalled[2 * BURST], news[BURST];
    for (int p = 0; p < probes; p += BURST) {
        const int count = min_int(BURST, probes - p);
        WITH_CONSTANT(count, recall(head, burst->probes + p, recalled + p, column, count, vectors))
    }
    answer(head, burst, recalled, news, column, vectors);
    WITH_CONSTANT(tokens, memorise(head, burst, news, column, tokens, vectors))
}

static void advance(struct head *head, int first_token, int tokens) {
    const int size = head->operation->value_size;
    struct burst burst;
    plan_burst(head, first_token, tokens, &burst);
    int column = 0;
    for (; column + TILE_VECTORS * LANES <= size; column += TILE_VECTORS * LANES)
        advance_tile(head, &burst, column, TILE_VECTORS);
    for (; column < size; column += LANES) advance_tile(head, &burst, column, 1);
}

static void leave_checkpoint(const struct head *head, const struct step *step, int table) {
    const struct recur *operation = head->operation;
    float *copy[operation->key_size];
    find_lines(operation, step, table, head->number, copy);
    for (int i = 0; i < operation->key_size; i++)
        memcpy(copy[i], head->lines[i], operation->value_size * sizeof(float));
}

static void recur_head(const void *argument, int task, int thread) {
    const struct job *job = argument;
    const struct recur *operation = job->operation;
    const struct step *step = job->step;
    const int heads = operation->value_heads, row = task / heads;
    const int next = min_int(task + 1, step->rows * heads - 1); /* which this thread may well get */
    float *lines[operation->key_size], *ahead[operation->key_size];
    find_lines(operation, step, row, task % heads, lines);
    find_lines(operation, step, next / heads, next % heads, ahead);
    struct head head = {
        .operation = operation,
        .number = task % heads,
        .lines = lines,
        .ahead = {.line = ahead, .end = ahead + operation->key_size},
    };
    if (begins_request(step, row))
        for (int i = 0; i < operation->key_size; i++)
            memset(lines[i], 0, operation->value_size * sizeof(float));

    const uint64_t mode = flush_subnormals(); /* to which memories decay */
    const int end = step->row_offsets[row + 1];
    for (int first = step->row_offsets[row], token = first; token < end; token++) {
        const int checkpoint = step->checkpoints[token], tokens = token + 1 - first;
        if (token + BURST < end) fetch_token(&head, token + BURST);
        if (tokens < BURST && token + 1 < end && checkpoint == NO_CHECKPOINT) continue;
        advance(&head, first, tokens);
        if (checkpoint != NO_CHECKPOINT) leave_checkpoint(&head, step, checkpoint);
        first = token + 1;
    }
    set_float_mode(mode);
}

void recur(const struct recur *operation, const struct step *step) {
    convolve(operation, step);
    parallel_for(recur_head, &(struct job){operation, step}, step->rows * operation->value_heads);
}
