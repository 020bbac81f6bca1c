/* Attention over the paged cache: shares a step's queries out as tasks, and reads the cache for
 * them. decode.c and prefill.c do the arithmetic.
 */
#include "attention.h"

#include "pool.h"

size_t attention_workspace_bytes(void) { return sizeof(struct workspace); }

void locate(const struct task *task, int first, int end, int lead, struct chunk *chunk) {
    const struct step *step = task->step;
    const size_t slot_bytes = task->size * size_of(step->cache_dtype);
    const int32_t *block = task->block_table + first / step->block_size * step->groups;
    int slot = first % step->block_size;
    chunk->count = lead + end - first;
    for (int at = lead; at < chunk->count; block += step->groups, slot = 0) {
        const char *key = cached(task->operation, step, 0, *block, task->kv_head, slot);
        const char *value = cached(task->operation, step, 1, *block, task->kv_head, slot);
        int run = min_int(step->block_size - slot, chunk->count - at);
        for (int i = 0; i < run; i++, at++) {
            chunk->keys[at] = key + i * slot_bytes;
            chunk->values[at] = value + i * slot_bytes;
        }
    }
    for (int at = 0; at < lead; at++) {
        chunk->keys[at] = chunk->keys[lead];
        chunk->values[at] = chunk->values[lead];
    }
    for (int at = chunk->count; at < round_up(chunk->count, LANES); at++) {
        chunk->keys[at] = chunk->keys[0];
        chunk->values[at] = chunk->values[0];
    }
}

INLINE void widen_as(enum dtype dtype, const char *const *slots, int count, int size, float *to) {
    const int padded = padded_size(size), whole = size / LANES * LANES;
    for (int slot = 0; slot < count; slot++, to += padded) {
        const char *from = slots[slot];
        for (int d = 0; d < whole; d += LANES)
            store(to + d, load_as(dtype, from + d * size_of(dtype)));
        for (int d = whole; d < padded; d += LANES) store(to + d, splat(0));
        if (whole < size)
            store(to + whole, load_some_as(dtype, from + whole * size_of(dtype), size - whole));
    }
}

void widen(const struct task *task, const char *const *slots, int count, float *to) {
    switch ((enum dtype)task->step->cache_dtype) {
    case FLOAT32: widen_as(FLOAT32, slots, count, task->size, to); break;
    case BFLOAT16: widen_as(BFLOAT16, slots, count, task->size, to); break;
    case FLOAT16: widen_as(FLOAT16, slots, count, task->size, to); break;
    case FLOAT8: widen_as(FLOAT8, slots, count, task->size, to); break;
    }
}

static int queries_per_task(const struct attend *operation, const struct step *step, int row) {
    int kv_heads = operation->heads.kv;
    int group = operation->heads.query / kv_heads;
    /* Tasks shrink until every thread has one. */
    int parts = divide_up(pool_size(), step->rows * kv_heads);
    int tokens = tokens_in(step, row), queries = tokens * group;
    if (tokens == 1) return min_int(divide_up(queries, parts), DECODE_HEADS);
    if (tokens > DECODE_TOKENS)
        return min_int(round_up(divide_up(queries, parts), BAND), TASK_QUERIES);
    /* Arithmetic bounds a draft's tasks, so it pays to read the cache twice to even them out. */
    if (queries > DECODE_HEADS) parts = divide_up(2 * pool_size(), step->rows * kv_heads);
    return divide_up(queries, max_int(parts, divide_up(queries, DRAFT_HEADS)));
}

static int row_of_task(const struct step *step, int index) {
    int low = 0, high = step->rows;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (step->task_offsets[middle] <= index) low = middle;
        else high = middle;
    }
    return low;
}

static void attend_some(const void *argument, int index, int thread) {
    const struct job *job = argument;
    const struct attend *operation = job->operation;
    const struct step *step = job->step;
    const struct heads heads = operation->heads;
    int row = row_of_task(step, index), within_row = index - step->task_offsets[row];
    int group = heads.query / heads.kv, queries = tokens_in(step, row) * group;
    int per_task = queries_per_task(operation, step, row), parts = divide_up(queries, per_task);
    /* Later queries see more keys. They go first, so that the last tasks are short. */
    int first_query = (parts - 1 - within_row % parts) * per_task;
    const int bidirectional = operation->bidirectional && step->last_seen;
    struct task task = {
        .operation = operation,
        .step = step,
        .space = (struct workspace *)step->workspaces + thread,
        .block_table = step->block_tables + step->table_offsets[row] + operation->group,
        .last_seen = bidirectional ? step->last_seen : step->positions,
        .first_token = step->row_offsets[row],
        .kv_head = within_row / parts,
        .group = group,
        .size = heads.size,
        .first_query = first_query,
        .queries = min_int(per_task, queries - first_query),
        .window = operation->window ? operation->window : INT32_MAX,
        .scale = LOG2_E * operation->scale * operation->cache_scales[0],
        .value_scale = operation->cache_scales[1],
    };
    if (tokens_in(step, row) <= DECODE_TOKENS) decode(&task);
    else prefill(&task);
}

void attend(const struct attend *operation, const struct step *step) {
    rotate_and_cache(operation, step);
    const struct heads heads = operation->heads;
    step->task_offsets[0] = 0;
    for (int row = 0; row < step->rows; row++) {
        int queries = tokens_in(step, row) * (heads.query / heads.kv);
        int tasks = heads.kv * divide_up(queries, queries_per_task(operation, step, row));
        step->task_offsets[row + 1] = step->task_offsets[row] + tasks;
    }
    parallel_for(attend_some, &(struct job){operation, step}, step->task_offsets[step->rows]);
}
