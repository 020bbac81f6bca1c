/* The library's entry points: a whole step runs in one call. */
#include "bytes.h"
#include "operations.h"

#include "pool.h"
#include "quantised.h"

EXPORT const struct {
    const char *instruction_set, *byte_products;
    int32_t lanes, tile_rows, input_chunk, strip, max_head_size, pairs;
} build = {
    INSTRUCTION_SET, BYTE_PRODUCTS, LANES, TILE_ROWS, INPUT_CHUNK, STRIP, MAX_HEAD_SIZE, PAIRS,
};

int start_threads(int wanted) {
    pool_start(wanted);
    return pool_size();
}

void run_step(const struct operation *operations, int count, const struct step *step) {
    pool_acquire();
    for (int i = 0; i < count; i++) {
        const void *fields = operations[i].fields;
        switch ((enum kind)operations[i].kind) {
        case EMBED: embed(fields, step); break;
        case ROTATIONS: compute_rotations(fields, step); break;
        case PROJECT: project(fields, step); break;
        case ADD: add(fields, step); break;
        case GATE: gate(fields, step); break;
        case SCALE: scale(fields, step); break;
        case MEAN_SQUARE: mean_square(fields, step); break;
        case NORMALISE: normalise(fields, step); break;
        case EXPERTS: mix_experts(fields, step); break;
        case ATTEND: attend(fields, step); break;
        case RECUR: recur(fields, step); break;
        case KEEP_SAMPLED: keep_sampled(fields, step); break;
        }
    }
    pool_release();
}
