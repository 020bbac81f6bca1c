// All of a mixture of experts but the experts' products. experts.py says how the kernels join up.

constexpr int NO_EXPERT = -1;

// logits = x times plain weights, plus the bias, and not rounded to 16 bits. Warps share out the
// inputs, so that a step of one token has many loads in flight.
// Grid: runs of tokens, runs of experts.
KERNEL(SCORE_WARPS * WARP, 2) score_experts(const Scoring p) {
    constexpr int EIGHTS = SCORE_TOKENS / 8, WARP_INPUTS = 4 * VECTOR;
    const int warp = warp_id(), across = lane_id() / 4, along = lane_id() % 4;
    const int first_token = blockIdx.x * SCORE_TOKENS, first_expert = blockIdx.y * SCORE_EXPERTS;
    float sums[EIGHTS][4] = {};
#pragma unroll 2
    for (int first = warp * WARP_INPUTS; first < p.inputs; first += SCORE_WARPS * WARP_INPUTS) {
        const int column = first + along * VECTOR;
        const auto vector_of = [&](Global<Half> matrix, int row, int rows) {
            const bool inside = row < rows && column < p.inputs;
            return inside ? matrix.load<Halves>(Index(row) * p.inputs + column) : Halves{};
        };
        const Halves upper = vector_of(p.weights, first_expert + across, p.experts);
        const Halves lower = vector_of(p.weights, first_expert + across + 8, p.experts);
        Halves x[EIGHTS];
#pragma unroll
        for (int n = 0; n < EIGHTS; n++)
            x[n] = vector_of(p.x, first_token + 8 * n + across, p.tokens);
        // A sum does not depend on its order, so both sides just take the same vector.
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; i++) {
            const int n = i % EIGHTS, word = i / EIGHTS * 2;
            const unsigned a[4] = {upper.words[word], lower.words[word], upper.words[word + 1],
                                   lower.words[word + 1]};
            multiply_add(sums[n], a, x[n].words[word], x[n].words[word + 1]);
        }
    }
    auto &by_warp = shared<float[SCORE_WARPS][SCORE_TOKENS][SCORE_EXPERTS]>(shared_start());
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++)
        by_warp[warp][i / 4 * 8 + 2 * along + i % 2][across + i % 4 / 2 * 8] = sums[i / 4][i % 4];
    __syncthreads();  // every warp's sums are in
    for (int i = threadIdx.x; i < SCORE_TOKENS * SCORE_EXPERTS; i += blockDim.x) {
        const int row = i / SCORE_EXPERTS, column = i % SCORE_EXPERTS;
        const int token = first_token + row, expert = first_expert + column;
        if (token >= p.tokens || expert >= p.experts) continue;
        float sum = p.bias.given() ? widen(p.bias.load(expert)) : 0;
#pragma unroll
        for (int w = 0; w < SCORE_WARPS; w++) sum += by_warp[w][row][column];
        p.logits.store(Index(token) * p.experts + expert, sum);
    }
}

// Keys are in the order of their merits, and of equal merits the first has the larger key. They are
// integers, all different and above 0, so that even NaNs give a choice of different, real experts.
INLINE Wide key_of(float merit, int index) {
    const unsigned bits = __float_as_uint(merit);
    return Wide(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (MOST_EXPERTS - index);
}

INLINE int index_of(Wide key) { return MOST_EXPERTS - int(key); }

struct Candidates {
    float scores[MOST_EXPERTS], merits[MOST_EXPERTS], worths[MOST_EXPERTS / 2];
};

// Lane i takes experts i, i + 32 and so on.
INLINE void find_merits(const Choosing &p, Candidates &own) {
    float largest = minus_infinity(), sum = 0;
#pragma unroll 4
    for (int e = lane_id(); e < p.experts; e += WARP) {
        own.scores[e] = p.logits.load(Index(blockIdx.x) * p.experts + e);
        own.merits[e] = p.choice_bias.given() ? p.choice_bias.load(e) : 0;
        largest = fmaxf(largest, own.scores[e]);
    }
    largest = largest_in_warp(largest);
    for (int e = lane_id(); e < p.experts; e += WARP) {
        const float logit = own.scores[e];
        own.scores[e] = p.sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - largest);
        sum += own.scores[e];
    }
    const float factor = p.sigmoid ? 1 : 1 / sum_over<WARP>(sum);
    for (int e = lane_id(); e < p.experts; e += WARP) {
        own.scores[e] *= factor;
        own.merits[e] += own.scores[e];
    }
    __syncwarp();  // every merit is in
}

// Lane i takes groups i, i + 32 and so on.
INLINE void rule_out_groups(const Choosing &p, Candidates &own) {
    const int size = p.experts / p.groups;
    for (int group = lane_id(); group < p.groups; group += WARP) {
        float best = minus_infinity(), second = best;
        for (int e = group * size; e < (group + 1) * size; e++) {
            second = fmaxf(second, fminf(best, own.merits[e]));
            best = fmaxf(best, own.merits[e]);
        }
        own.worths[group] = best + second;
    }
    __syncwarp();  // every group's worth is in
    for (int group = lane_id(); group < p.groups; group += WARP) {
        int better = 0;
        for (int other = 0; other < p.groups; other++)
            better += key_of(own.worths[other], other) > key_of(own.worths[group], group);
        if (better < p.chosen_groups) continue;
        for (int e = group * size; e < (group + 1) * size; e++) own.merits[e] = minus_infinity();
    }
    __syncwarp();  // the losers are out
}

// The best expert of those whose keys are below `limit`.
INLINE Wide best_below(Wide limit, const Candidates &own, int experts) {
    Wide best = 0;
#pragma unroll 4
    for (int e = lane_id(); e < experts; e += WARP) {
        const Wide key = key_of(own.merits[e], e);
        if (key < limit) best = max(best, key);
    }
#pragma unroll
    for (int mask = 1; mask < WARP; mask *= 2)
        best = max(best, __shfl_xor_sync(ALL_LANES, best, mask));
    return best;
}

// Lane i ends up with the token's i-th choice. Grid: tokens.
KERNEL(WARP, 1) choose_experts(const Choosing p) {
    constexpr float LEAST_SUM = 1e-20f;  // since sigmoids may all round to 0
    const int pair = blockIdx.x * p.chosen + lane_id();
    const bool has_choice = lane_id() < p.chosen;
    // A padding token has no entry. It takes no expert, or their weights would be read for it.
    if (p.entries.given() && p.entries.load(blockIdx.x) < 0) {
        if (has_choice) p.choices.store(pair, NO_EXPERT);
        return;
    }
    Candidates &own = shared<Candidates>(shared_start());
    find_merits(p, own);
    if (p.groups > 1) rule_out_groups(p, own);
    int expert = 0;
    Wide key = ~Wide(0);
    for (int i = 0; i < p.chosen; i++) {
        key = best_below(key, own, p.experts);
        if (i == lane_id()) expert = index_of(key);
    }
    float weight = has_choice ? own.scores[expert] : 0;
    if (p.renormalise) weight /= sum_over<WARP>(weight) + LEAST_SUM;
    if (!has_choice) return;
    p.choices.store(pair, expert);
    p.weights.store(pair, p.scales.given() ? weight * p.scales.load(expert) : weight);
}

// Calls `visit(pair, expert)` for each pair of a token that is no padding.
template <class Visit> INLINE void each_pair(const Sorting &p, Visit visit) {
    constexpr int AT_ONCE = 8;  // loads in flight
    for (int first = threadIdx.x; first < p.pairs; first += AT_ONCE * MOST_EXPERTS) {
        int experts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int pair = first + i * MOST_EXPERTS;
            experts[i] = pair < p.pairs ? p.choices.load(pair) : NO_EXPERT;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (experts[i] != NO_EXPERT) visit(first + i * MOST_EXPERTS, experts[i]);
    }
}

// The sum over this lane and those before it.
INLINE int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int before = __shfl_sync(ALL_LANES, value, (lane_id() - distance) & (WARP - 1));
        if (lane_id() >= distance) value += before;
    }
    return value;
}

// A counting sort in one block, with a thread for each expert. The order of one expert's pairs is
// left to chance, since a pair's products do not depend on its place in a batch.
KERNEL(MOST_EXPERTS, 1) sort_pairs(const Sorting p) {
    static_assert(MOST_EXPERTS == WARP * WARP, "one warp sums up all warps");
    struct Tally {
        unsigned places[MOST_EXPERTS];  // first the counts, then where the next pair goes
        int by_warp[WARP];
    } &tally = shared<Tally>(shared_start());
    const int expert = threadIdx.x, warp = warp_id();
    tally.places[expert] = 0;
    __syncthreads();  // the counts are 0
    each_pair(p, [&](int, int chosen) { atomicAdd(&tally.places[chosen], 1u); });
    __syncthreads();  // every pair is counted

    const int count = tally.places[expert], batches = (count + p.batch_size - 1) / p.batch_size;
    const int in_warp = running_sum(batches);
    if (lane_id() == WARP - 1) tally.by_warp[warp] = in_warp;
    __syncthreads();  // every warp's batches are counted
    const int warps = running_sum(tally.by_warp[lane_id()]);
    const int used = __shfl_sync(ALL_LANES, warps, WARP - 1);
    const int first = __shfl_sync(ALL_LANES, warps, warp) - tally.by_warp[warp] + in_warp - batches;
    tally.places[expert] = first * p.batch_size;
    for (int i = 0; i < batches; i++) {
        const int pairs = min(p.batch_size, count - i * p.batch_size);
        p.batches.store(2 * (first + i), Batch{expert, pairs});
    }
    for (int i = used + threadIdx.x; i < p.most_batches; i += MOST_EXPERTS)
        p.batches.store(2 * i, Batch{});
    __syncthreads();  // every expert has its first place
    each_pair(p, [&](int pair, int chosen) {
        p.sorted.store(atomicAdd(&tally.places[chosen], 1u), pair);
    });
}

// out = the weighted sum of a token's pairs, in the order of choice. Grid: tokens, runs of columns.
KERNEL(ROW_THREADS, 1) sum_pairs(const Summing p) {
    const int column = own_column(), first = blockIdx.x * p.chosen;
    if (column >= p.width) return;
    const int count = p.choices.load(first) == NO_EXPERT ? 0 : p.chosen;
    Floats sums = {};
#pragma unroll 4
    for (int pair = first; pair < first + count; pair++) {
        const float weight = p.weights.load(pair);
        Floats y = widened(p.results.load<Halves>(Index(pair) * p.width + column));
#pragma unroll
        for (int i = 0; i < VECTOR; i++) sums[i] = fmaf(weight, y[i], sums[i]);
    }
    p.out.store(Index(blockIdx.x) * p.width + column, narrowed(sums));
}
