/* From a router's logits to a token's experts and their weights. See reference/experts.py. */
#include "routing.h"

#include <math.h>

#define LEAST_SUM 1e-20f

static void softmax(const float *logits, int count, float *scores) {
    float peak = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int i = 0; i < count; i++) sum += scores[i] = expf(logits[i] - peak);
    for (int i = 0; i < count; i++) scores[i] /= sum;
}

/* NaN beats every number. So it is chosen, and reaches the token's output through its weight. */
INLINE int beats(float a, float b) { return !(a <= b) && b == b; }

/* The indices of the `wanted` best merits, best first. Of equal merits, the first is better. */
static void find_best(const float *merits, int count, int wanted, int *best) {
    for (int i = 0; i < count; i++) {
        int rank = min_int(i, wanted);
        for (; rank > 0 && beats(merits[i], merits[best[rank - 1]]); rank--)
            if (rank < wanted) best[rank] = best[rank - 1];
        if (rank < wanted) best[rank] = i;
    }
}

static void rule_out_groups(const struct routing *routing, float *merits, int count) {
    const int size = count / routing->groups;
    float worths[routing->groups];
    int ranked[routing->groups];
    for (int group = 0; group < routing->groups; group++) {
        const float *own = merits + group * size;
        int best[2] = {0};
        find_best(own, size, 2, best);
        worths[group] = own[best[0]] + own[best[1]];
    }
    find_best(worths, routing->groups, routing->groups, ranked);
    for (int rank = routing->chosen_groups; rank < routing->groups; rank++)
        for (int i = 0; i < size; i++) merits[ranked[rank] * size + i] = -INFINITY;
}

void route(const struct experts *experts, const float *logits, struct choice *choices) {
    const struct routing *routing = &experts->routing;
    const int count = experts->count;
    float scores[count], merits[count];
    if (routing->sigmoid) {
        for (int i = 0; i < count; i++) scores[i] = 1 / (1 + expf(-logits[i]));
    } else {
        softmax(logits, count, scores);
    }
    for (int i = 0; i < count; i++)
        merits[i] = experts->choice_bias ? scores[i] + experts->choice_bias[i] : scores[i];
    if (routing->groups > 1) rule_out_groups(routing, merits, count);

    int best[routing->chosen];
    find_best(merits, count, routing->chosen, best);
    float sum = 0;
    for (int i = 0; i < routing->chosen; i++) sum += scores[best[i]];
    for (int i = 0; i < routing->chosen; i++) {
        float weight = scores[best[i]];
        if (routing->renormalise) weight /= sum + LEAST_SUM;
        if (experts->scales) weight *= experts->scales[best[i]];
        choices[i] = (struct choice){.expert = best[i], .weight = weight};
    }
}
