// From a row of logits to a token, as kernels/sampling.py defines it. A block has a row.
//
// A token's depth is how far its logit lies below the row's peak. Depths are never negative, so
// their bits sort as they do, and a cut-off is found digit by digit from histograms. Those hold
// integers, whose sums do not depend on the order of the threads.
//
// A row is read once for the peak, three or four times for each of top-k and top-p, and once for
// the race. A pass skips a group of tokens whose best one is known to be cut off. In a model's
// peaked distribution that is nearly every group, from the third pass on.

constexpr int PER_LANE = DRAW_GROUP / WARP;
constexpr int BIN_BITS = 11, BINS = 1 << BIN_BITS;
constexpr float LARGEST = 3.40282347e38f;

struct Best {
    float value;
    int index;

    // The first of equals wins.
    INLINE void consider(Best other) {
        if (other.value > value || (other.value == value && other.index < index)) *this = other;
    }

    INLINE void join_warp() {
#pragma unroll
        for (int mask = 1; mask < WARP; mask *= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, value, mask);
            consider({other, __shfl_xor_sync(ALL_LANES, index, mask)});
        }
    }
};

// A sum of 64 bits. Shared memory has a fast atomic addition only for 32.
struct Bin {
    unsigned low, high;

    INLINE Wide sum() const { return Wide(high) << 32 | low; }

    INLINE void add(unsigned amount) {
        if (atomicAdd(&low, amount) + amount < amount) atomicAdd(&high, 1u);
    }
};

// The bin in which a running sum reaches its goal, and that sum before and after the bin.
struct Crossing {
    Wide before, after;
    int bin;
};

struct Workspace {
    Bin bins[BINS];
    float group_peaks[DRAW_MOST_GROUPS], group_weights[DRAW_MOST_GROUPS];
    Wide sum_by_warp[WARP];
    Best best_by_warp[WARP];
    Crossing crossing;
};
static_assert(sizeof(Workspace) <= DRAW_SHARED);

INLINE Workspace &workspace() { return shared<Workspace>(shared_start()); }

// The largest of score(0) to score(count - 1), in every thread.
template <class Score> INLINE Best best_of(int count, Score score) {
    const Best none = {minus_infinity(), count};
    Best best = none;
    __syncthreads();  // what `score` reads is written, and the last call's results are read
    for (int i = threadIdx.x; i < count; i += blockDim.x) best.consider({score(i), i});
    best.join_warp();
    if (lane_id() == 0) workspace().best_by_warp[threadIdx.x / WARP] = best;
    __syncthreads();  // every warp's best is in
    best = lane_id() * WARP < blockDim.x ? workspace().best_by_warp[lane_id()] : none;
    best.join_warp();
    return best;
}

INLINE Wide running_sum_in_warp(Wide value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const Wide earlier = __shfl_sync(ALL_LANES, value, lane_id() - distance);
        if (lane_id() >= distance) value += earlier;
    }
    return value;
}

// A running sum over the bins. Each thread has some consecutive ones.
struct BinScan {
    int count, first;
    Wide before, total;

    INLINE BinScan() : count(BINS / blockDim.x), first(threadIdx.x * count) {
        Wide own = 0;
        __syncthreads();  // the histogram is whole
        for (int i = 0; i < count; i++) own += workspace().bins[first + i].sum();
        const Wide in_warp = running_sum_in_warp(own);
        if (lane_id() == WARP - 1) workspace().sum_by_warp[threadIdx.x / WARP] = in_warp;
        __syncthreads();  // every warp's sum is in
        const Wide of_warp = lane_id() * WARP < blockDim.x ? workspace().sum_by_warp[lane_id()] : 0;
        const Wide of_warps = running_sum_in_warp(of_warp);
        before = __shfl_sync(ALL_LANES, of_warps - of_warp, threadIdx.x / WARP) + in_warp - own;
        total = __shfl_sync(ALL_LANES, of_warps, WARP - 1);
    }

    // The goal is from 1 to the total.
    INLINE Crossing reach(Wide goal) const {
        Wide sum = before;
        for (int bin = first; bin < first + count; bin++) {
            const Wide after = sum + workspace().bins[bin].sum();
            if (sum < goal && goal <= after) workspace().crossing = {sum, after, bin};
            sum = after;
        }
        __syncthreads();  // the one thread that has the crossing has written it
        return workspace().crossing;
    }
};

struct Cutoff {
    unsigned depth;  // the bits of the deepest that is kept
    Wide surplus;    // by how much the kept tokens exceed the goal
};

struct Row {
    Global<float> logits;
    int size, groups;
    float peak;

    INLINE float logit(int token) const {
        return token < size ? logits.load(token) : minus_infinity();
    }

    INLINE unsigned depth(float logit) const { return __float_as_uint(fabsf(peak - logit)); }

    // A warp visits a group at a time. Rows may have any length, so the loads are of 32 bits.
    template <class Wanted, class Visit> INLINE void each_group(Wanted wanted, Visit visit) const {
        for (int group = warp_id(); group < groups; group += blockDim.x / WARP) {
            if (!wanted(group)) continue;
            const int first = group * DRAW_GROUP + lane_id();
            float own[PER_LANE];
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) own[i] = logit(first + i * WARP);
            visit(group, own);
        }
    }

    template <class Visit> INLINE void each_group_within(unsigned deepest, Visit visit) const {
        const float *peaks = workspace().group_peaks;
        each_group([&](int group) { return depth(peaks[group]) <= deepest; }, visit);
    }

    // Sets the peak, which a NaN makes infinite, and returns the first group that has it.
    INLINE int find_peak() {
        float *peaks = workspace().group_peaks;
        each_group([](int) { return true; }, [&](int group, const float(&own)[PER_LANE]) {
            float most = minus_infinity();
#pragma unroll
            for (float x : own) most = fmaxf(most, x == x ? x : -minus_infinity());
#pragma unroll
            for (int mask = 1; mask < WARP; mask *= 2)
                most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, mask));
            if (lane_id() == 0) peaks[group] = most;
        });
        const Best best = best_of(groups, [&](int group) { return peaks[group]; });
        peak = best.value;
        return best.index;
    }

    // The least depth at which the tokens' amounts add up to goal(their total). Tokens below
    // `deepest` do not count.
    template <class Amount, class Goal>
    INLINE Cutoff find_cutoff(unsigned deepest, Amount amount, Goal goal_of) const {
        // The first histogram spreads the usual depths, 1/4 to 64, over all bins, since additions
        // to one bin take turns. Its outer bins hold the rest.
        unsigned low = 0, high = deepest, origin = __float_as_uint(0.25f), shift = 15;
        for (Wide goal = 0;;) {
            for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) workspace().bins[bin] = {};
            __syncthreads();  // the histogram is empty
            each_group_within(high, [&](int, const float(&own)[PER_LANE]) {
#pragma unroll
                for (float x : own) {
                    const unsigned bits = depth(x);
                    if (bits < low || bits > high) continue;
                    const unsigned bin = min((max(bits, origin) - origin) >> shift, BINS - 1u);
                    if (const unsigned added = amount(bits)) workspace().bins[bin].add(added);
                }
            });
            const BinScan scan;
            if (goal == 0) goal = goal_of(scan.total);
            if (goal > scan.total) return {deepest, 0};
            const Crossing crossing = scan.reach(goal);
            const unsigned start = origin + (crossing.bin << shift);
            if (crossing.bin > 0) low = start;
            if (crossing.bin < BINS - 1) high = min(high, start + (1 << shift) - 1);
            if (low == high) return {high, crossing.after - goal};
            goal -= crossing.before;
            origin = low;
            shift = max(0, 32 - __clz(high - low) - BIN_BITS);
        }
    }
};

// SplitMix64, as in the reference.
struct Noise {
    static constexpr Wide GOLDEN_RATIO = 0x9E3779B97F4A7C15;
    Wide key;

    static INLINE Wide mix(Wide bits) {
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return bits ^ bits >> 31;
    }

    INLINE Noise(Wide seed, int position)
        : key(mix(mix(seed + GOLDEN_RATIO) + position * GOLDEN_RATIO)) {}

    // A runner's score in the race.
    INLINE float score(float weight, int runner) const {
        if (weight == 0) return 0;
        const Wide bits = mix(key + (runner + 1) * GOLDEN_RATIO);
        return weight / float(-log((double(bits >> 12) + 0.5) * 0x1p-52));
    }
};

// Grid: 1, rows. The number of threads is a power of two.
KERNEL(DRAW_THREADS, 1) draw(const Drawing p) {
    const DrawRow how = p.rows.own<DrawRow>();
    const auto answer = [&](Index token) {
        if (threadIdx.x == 0) p.tokens.store(blockIdx.y, token);
    };
    Row row = {p.logits + Index(blockIdx.y) * p.vocabulary, p.vocabulary};
    row.groups = (p.vocabulary + DRAW_GROUP - 1) / DRAW_GROUP;
    int first = row.find_peak() * DRAW_GROUP;
    if (fabsf(row.peak) > LARGEST) return answer(NO_TOKEN);
    const auto member = [&](int i) { return row.logit(first + i); };
    if (how.top_k == 1) return answer(first + best_of(DRAW_GROUP, member).index);

    // The bound is a little generous, since `weight` has the last word.
    const float least = fmaxf(how.log_min_p, LOWEST_EXPONENT);
    Cutoff cutoff = {__float_as_uint(fminf(fabsf(least) / how.scale * 1.001f, LARGEST)), 0};
    const auto weight = [&](unsigned depth) {
        const float exponent = -__uint_as_float(depth) * how.scale;
        const bool kept = depth <= cutoff.depth && exponent >= least;
        return kept ? power_of_two(1.44269504f * exponent) : 0;
    };
    if (how.top_k < p.vocabulary) {
        const auto one = [](unsigned) { return 1u; };
        cutoff = row.find_cutoff(cutoff.depth, one, [&](Wide) { return Wide(how.top_k); });
    }
    if (how.top_p < 1) {
        // Weights count in units of 2^-32. The conversion saturates, so the peak's is 2^32 - 1.
        const auto whole = [&](unsigned depth) { return __float2uint_rn(weight(depth) * 0x1p32f); };
        // Tokens that only tie with the k-th are kept, but are no part of the total.
        const Wide tied = cutoff.surplus * whole(cutoff.depth);
        cutoff = row.find_cutoff(cutoff.depth, whole, [&](Wide total) {
            return max(Wide(1), Wide(ceil(double(total - tied) * how.top_p)));
        });
    }

    float *weights = workspace().group_weights;
    for (int group = threadIdx.x; group < row.groups; group += blockDim.x) weights[group] = 0;
    __syncthreads();  // a group that is skipped weighs nothing
    row.each_group_within(cutoff.depth, [&](int group, const float(&own)[PER_LANE]) {
        float sum = 0;
#pragma unroll
        for (float x : own) sum += weight(row.depth(x));
        sum = sum_over<WARP>(sum);
        if (lane_id() == 0) weights[group] = sum;
    });
    const Noise noise(how.seed, how.position);
    const auto of_group = [&](int i) { return noise.score(weights[i], DRAW_GROUP + i); };
    first = best_of(row.groups, of_group).index * DRAW_GROUP;
    const auto of_member = [&](int i) { return noise.score(weight(row.depth(member(i))), i); };
    answer(first + best_of(DRAW_GROUP, of_member).index);
}

// Adds a request's new tokens to its counts, and penalises the tokens that it has had.
// Grid: 1, penalised rows.
KERNEL(DRAW_THREADS, 1) penalise(const Penalising p) {
    constexpr int AT_ONCE = 8;  // loads in flight, to fill the bus
    const PenaltyRow how = p.rows.own<PenaltyRow>();
    const Global<int> counts = p.counts + Index(how.counts_row) * p.vocabulary;
    const Global<int> tokens = p.tokens + how.first_token;
    if (how.prompt_tokens) {
        for (int i = threadIdx.x; i < p.vocabulary; i += blockDim.x) counts.store(i, 0);
        __syncthreads();  // nothing is left of the row's last request
        for (int i = threadIdx.x; i < how.prompt_tokens; i += blockDim.x)
            counts.store(tokens.load(i), 1);
        __syncthreads();  // the output's counts come on top of the prompt's marks
    }
    for (int i = how.prompt_tokens + threadIdx.x; i < how.new_tokens; i += blockDim.x)
        counts.add_atomically(tokens.load(i), 2);
    __syncthreads();  // the counts are whole

    const Global<float> logits = p.logits + Index(how.row) * p.vocabulary;
    for (int first = threadIdx.x; first < p.vocabulary; first += AT_ONCE * blockDim.x) {
        int own[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int token = first + i * blockDim.x;
            own[i] = token < p.vocabulary ? counts.load(token) : 0;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (own[i] == 0) continue;
            const int token = first + i * blockDim.x;
            float x = logits.load(token);
            const float changed = x > 0 ? x / how.repetition : x * how.repetition;
            // An extreme penalty must not make a sound logit infinite.
            if (fabsf(x) <= LARGEST) x = fminf(fmaxf(changed, -LARGEST), LARGEST);
            if (const int times = own[i] / 2) x -= how.presence + how.frequency * times;
            logits.store(token, x);
        }
    }
}
