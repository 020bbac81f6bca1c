/* The library's entry points: a whole step runs in one call. */
#include "bytes.h"
#include "step.h"

#include "pool.h"
#include "quantised.h"

EXPORT const struct {
    const char *instruction_set, *byte_products;
    int32_t lanes, tile_rows, input_chunk, strip, max_head_size, pairs;
} build = {
    INSTRUCTION_SET, BYTE_PRODUCTS, LANES, TILE_ROWS, INPUT_CHUNK, STRIP, MAX_HEAD_SIZE, PAIRS,
};

static void keep_sampled(const struct job *job) {
    const struct buffer *x = job->operation->x, *out = job->operation->out;
    for (int i = 0; i < job->step->samples; i++)
        memcpy(row_of(out, i), row_of(x, job->step->sampled[i]), x->stride * sizeof(float));
}

int start_threads(int wanted) {
    pool_start(wanted);
    return pool_size();
}

void run_step(const struct operation *operations, int count, const struct step *step) {
    pool_acquire();
    for (int i = 0; i < count; i++) {
        struct job job = {&operations[i], step};
        switch ((enum kind)operations[i].kind) {
        case EMBED: embed(&job); break;
        case ROTATIONS: compute_rotations(&job); break;
        case PROJECT: project(&job); break;
        case ADD: add(&job); break;
        case ATTEND:
            rotate_and_cache(&job);
            attend(&job);
            break;
        case KEEP_SAMPLED: keep_sampled(&job); break;
        }
    }
    pool_release();
}
