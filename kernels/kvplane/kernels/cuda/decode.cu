// Attention for a request's new token, or for that and a short draft, which costs the time to read
// its keys and values.
//
// A block takes one KV head and a fragment of query rows over one piece of a context. Its warps
// take turns at the piece's tiles, each with a copy pipeline of its own, and meet only at the start
// and the end. But the warps of a head's slices share a pipeline.

struct DecodeWork {
    int token, table, position;  // of the first token
    int tokens;                  // whose query rows fit one fragment
    int first_key, end_key;
    int partial, pieces;  // with several pieces, token t's result goes to partial + t * pieces
};

struct MergeWork {
    int token, first_partial, pieces;
    int next;  // the item that the block takes after this one, or 0
};

constexpr int DECODE_KEYS = 16;
constexpr int DECODE_STAGE_BYTES = 2 * DECODE_KEYS * ROW_BYTES;
constexpr int PIPELINE_BYTES = DECODE_STAGES * DECODE_STAGE_BYTES;
constexpr int PIPELINES = DECODE_WARPS / SLICES;
static_assert(DECODE_SHARED == FRAGMENT * ROW_BYTES + PIPELINES * PIPELINE_BYTES);
static_assert(SLICES == 1 || PIPELINES == 1, "all warps must come to meet_slices equally often");

// A pipeline's result takes its place.
struct PipelineResult {
    Pair out[FRAGMENT][HEAD_SIZE / 2 + 4];  // padded, to spread the rows over the banks
    float level[FRAGMENT], total[FRAGMENT];
};
static_assert(sizeof(PipelineResult) <= PIPELINE_BYTES);

// Weighted means of values over different keys, joined into one.
struct Blend {
    float level = -1e30f, total = 0;
    Pair sum = {0, 0};

    // `part` and `weight` count in units of 2^`part_level`.
    INLINE void add(Pair part, float weight, float part_level) {
        const float raised = fmaxf(level, part_level);
        const float old = power_of_two(level - raised), fresh = power_of_two(part_level - raised);
        sum = {sum.low * old + part.low * fresh, sum.high * old + part.high * fresh};
        total = total * old + weight * fresh;
        level = raised;
    }
    INLINE void add_sink(const Attention &p, int head) {
        if (has_sinks(p)) add({0, 0}, 1, sink_level(p, head));
    }
    INLINE Pair mean() const { return {sum.low / total, sum.high / total}; }
};

INLINE unsigned pipeline_of(int turn) {
    return shared_start() + FRAGMENT * ROW_BYTES + turn * PIPELINE_BYTES;
}

INLINE void join_pipelines(const Attention &p, const DecodeWork &work) {
    const int heads = p.kv_heads * p.group, rows = work.tokens * p.group;
#pragma unroll 1
    for (int i = threadIdx.x; i < rows * HEAD_SIZE / 2; i += DECODE_WARPS * WARP) {
        const int row = i / (HEAD_SIZE / 2), pair = i % (HEAD_SIZE / 2);
        Blend blend;
#pragma unroll
        for (int turn = 0; turn < PIPELINES; turn++) {
            const PipelineResult &result = shared<PipelineResult>(pipeline_of(turn));
            blend.add(result.out[row][pair], result.total[row], result.level[row]);
        }
        const int token = row / p.group, head = blockIdx.x * p.group + row % p.group;
        if (work.pieces == 1) blend.add_sink(p, head);
        const Pair mean = blend.mean();
        if (work.pieces == 1) {
            const Index out = (Index(work.token + token) * heads + head) * HEAD_SIZE + pair * 2;
            p.out.store(out, pack(mean.low, mean.high));
        } else {
            const Index partial = Index(work.partial + token * work.pieces) * heads + head;
            p.partials.store(partial * HEAD_SIZE + pair * 2, mean);
            if (pair == 0) p.levels.store(partial, blend.level + log2f(blend.total));
        }
    }
}

// Grid: KV heads, pieces.
KERNEL(DECODE_WARPS * WARP, 1) decode_attention(const Attention p) {
    const DecodeWork work = p.work.own<DecodeWork>();
    if (work.pieces == 0) return;  // padding
    const int turn = warp_id() / SLICES;
    constexpr int STRIDE = PIPELINES * DECODE_KEYS, AHEAD = DECODE_STAGES - 1;
    constexpr int VALUES = DECODE_KEYS * ROW_BYTES;
    const int first_key = work.first_key + turn * DECODE_KEYS;
    const unsigned queries = shared_start(), pipeline = pipeline_of(turn);
    const auto place_of = [&](int key) {
        return look_up(p, work.table, key + lane_id() % DECODE_KEYS, work.end_key);
    };
    const auto fetch = [&](int key, Place place, int stage) {
        const unsigned tile = pipeline + stage * DECODE_STAGE_BYTES;
        if (key < work.end_key) copy_keys<DECODE_KEYS>(p, place, tile, VALUES);
        close_copy_group();
    };

    Place places[DECODE_STAGES];
#pragma unroll
    for (int i = 0; i < DECODE_STAGES; i++) places[i] = place_of(first_key + i * STRIDE);
    constexpr int OWN = FRAGMENT / PIPELINES;
    static_assert(OWN % 8 == 0);
    const int rows = work.tokens * p.group;
    copy_queries<OWN>(p, work.token, turn * OWN, rows, queries + turn * OWN * ROW_BYTES);
    close_copy_group();
#pragma unroll
    for (int i = 0; i < AHEAD; i++) fetch(first_key + i * STRIDE, places[i], i);
    await_copies<AHEAD>();
    __syncthreads();  // the queries are in

    Softmax<1, DECODE_KEYS> softmax;
    Place next = places[AHEAD];
    int stage = 0;
    for (int key = first_key; key < work.end_key; key += STRIDE) {
        const unsigned tile = pipeline + stage * DECODE_STAGE_BYTES;
        await_copies<AHEAD - 1>();
        widen_keys<DECODE_KEYS>(tile, VALUES);
        meet_slices();  // this tile is in, and the last one is done with
        fetch(key + AHEAD * STRIDE, next, stage == 0 ? AHEAD : stage - 1);
        next = place_of(key + DECODE_STAGES * STRIDE);
        softmax.score(queries, tile);
        const int ahead = work.position - key;
        if (ahead < DECODE_KEYS - 1 || ahead + work.tokens > p.window)
            softmax.mask([&](int row) { return Seen{ahead + row / p.group, unsigned(p.window)}; });
        softmax.add_values(tile + VALUES, p.scale);
        stage = stage == AHEAD ? 0 : stage + 1;
    }
    softmax.finish(p.value_scale);

    meet_slices();
    PipelineResult &result = shared<PipelineResult>(pipeline);
    softmax.each_row([&](int, int half) {
        const int row = fragment_row(half);
#pragma unroll
        for (int vector = 0; vector < SLICE_VECTORS; vector++) {
            const float(&out)[4] = softmax.out[0][vector];
            const int pair = (slice_start() + vector) * 4 + lane_id() % 4;
            result.out[row][pair] = {out[half * 2], out[half * 2 + 1]};
        }
        if (lane_id() % 4 == 0 && own_slice() == 0) {
            result.level[row] = softmax.level[0][half];
            result.total[row] = softmax.total[0][half];
        }
    });
    __syncthreads();  // both results are in
    join_pipelines(p, work);
}

INLINE void merge(const Attention &p, const MergeWork &work) {
    constexpr int AT_ONCE = 16;  // loads in flight: at batch 1 this kernel is all latency
    const int heads = p.kv_heads * p.group, column = threadIdx.x * 2;
    Blend blend;
    blend.add_sink(p, blockIdx.x);
    for (int first = 0; first < work.pieces; first += AT_ONCE) {
        Pair means[AT_ONCE] = {};
        float levels[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const Index partial = Index(work.first_partial + first + i) * heads + blockIdx.x;
            levels[i] = minus_infinity();
            if (first + i >= work.pieces) continue;
            means[i] = p.partials.load<Pair>(partial * HEAD_SIZE + column);
            levels[i] = p.levels.load(partial);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) blend.add(means[i], 1, levels[i]);
    }
    const Pair mean = blend.mean();
    const Index out = (Index(work.token) * heads + blockIdx.x) * HEAD_SIZE + column;
    p.out.store(out, pack(mean.low, mean.high));
}

// Joins a token's partials, from decode or prefill, in a fixed order.
// Grid: query heads, tokens whose contexts were split.
KERNEL(HEAD_SIZE / 2, 1) merge_pieces(const Attention p) {
    MergeWork work = p.work.own<MergeWork>();
    while (work.pieces > 0) {  // 0 in padding
        merge(p, work);
        if (work.next == 0) return;
        work = p.work.load<MergeWork>(work.next * sizeof(MergeWork) / sizeof(int));
    }
}
