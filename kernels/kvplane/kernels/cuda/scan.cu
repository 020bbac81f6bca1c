// Takes a recurrent layer's memory through a row's tokens, one after another.
//
// A memory's columns do not depend on each other. So a block takes a slab of 32 columns of one
// value head, and a single row has blocks for a whole GPU. The slab stays in registers, where 16
// lanes share four columns, and so a sum over the keys needs no barrier. To and from the pool it
// passes through shared memory, to move in runs of 128 bytes.

constexpr int SLAB_QUADS = SLAB / QUAD;
constexpr int SLABS = (VALUE_SIZE + SLAB - 1) / SLAB;
constexpr int KEY_LANES = SCAN_THREADS / SLAB_QUADS;
constexpr int WARP_QUADS = WARP / KEY_LANES;
constexpr int KEY_QUADS = KEY_SIZE / QUAD;
constexpr int OWN_KEY_QUADS = (KEY_QUADS + KEY_LANES - 1) / KEY_LANES;

constexpr int STAGE_TOKENS = SCAN_THREADS / WARP;  // a warp copies one
constexpr int STAGES_AHEAD = SCAN_STAGES - 1;
constexpr int STAGE_SUMS = STAGE_TOKENS * QUAD;
static_assert(STAGE_SUMS == KEY_LANES, "each lane stores one of a stage's results");

// What a block needs of one token.
struct Token {
    Quad query[KEY_QUADS], key[KEY_QUADS], value[SLAB_QUADS], head;
};

struct ScanShared {
    Quad slab[KEY_SIZE][SLAB_QUADS];
    Index line_starts[KEY_SIZE];
    Token stages[SCAN_STAGES][STAGE_TOKENS];
};
static_assert(sizeof(ScanShared) == SCAN_SHARED);

INLINE int own_head() { return blockIdx.x / SLABS; }
INLINE int slab_start() { return blockIdx.x % SLABS * SLAB; }

// A head's last slab may have columns to spare.
INLINE bool in_memory(int quad) {
    return VALUE_SIZE % SLAB == 0 || slab_start() + quad * QUAD < VALUE_SIZE;
}

INLINE int key_lane() { return lane_id() / WARP_QUADS; }
INLINE int own_quad() { return threadIdx.x / WARP * WARP_QUADS + lane_id() % WARP_QUADS; }

// Calls `visit(i, key_quad)` for each four keys that this lane has.
template <class Visit> INLINE void each_key_quad(Visit visit) {
#pragma unroll
    for (int i = 0; i < OWN_KEY_QUADS; i++) {
        const int key_quad = i * KEY_LANES + key_lane();
        if (KEY_QUADS % KEY_LANES == 0 || key_quad < KEY_QUADS) visit(i, key_quad);
    }
}

// A line's quads are permuted by its number, or the lanes of a column would share their banks.
INLINE unsigned slab_address(int key, int quad) {
    const int permuted = quad ^ key / QUAD * WARP_QUADS % SLAB_QUADS;
    return shared_start() + (key * SLAB_QUADS + permuted) * sizeof(Quad);
}

INLINE Index &line_start_of(int key) { return shared<ScanShared>(shared_start()).line_starts[key]; }

INLINE unsigned token_address(unsigned stage, int index) {
    constexpr int BEFORE = KEY_SIZE * (SLAB_QUADS * sizeof(Quad) + sizeof(Index));
    return shared_start() + BEFORE + (stage % SCAN_STAGES * STAGE_TOKENS + index) * sizeof(Token);
}

INLINE void locate_lines(const Recurring &p, int table) {
    for (int key = threadIdx.x; key < KEY_SIZE; key += SCAN_THREADS)
        line_start_of(key) = line_start(p, table, own_head() * KEY_SIZE + key) + slab_start();
}

// Calls `move(address, place in the pool)` for this thread's part of the located lines.
template <class Move> INLINE void each_quad_of_lines(const Recurring &p, Move move) {
    const int quad = threadIdx.x % SLAB_QUADS;
    if (!in_memory(quad)) return;
#pragma unroll
    for (int first = 0; first < KEY_SIZE; first += KEY_LANES) {
        const int key = first + threadIdx.x / SLAB_QUADS;
        if (KEY_SIZE % KEY_LANES == 0 || key < KEY_SIZE)
            move(slab_address(key, quad), p.pool + line_start_of(key) + quad * QUAD);
    }
}

// Start copying one stage of the tokens from `first` to `end`.
INLINE void fetch(const Recurring &p, int first, int end, int stage) {
    const int index = threadIdx.x / WARP, token = first + stage * STAGE_TOKENS + index;
    if (token < end) {
        const Global<float> row = prepared(p, token);
        const Global<float> query = row + own_head() / p.group * KEY_SIZE;
        const Global<float> value = row + 2 * key_channels(p) + own_head() * VALUE_SIZE;
        const auto copy = [&](int quad, Global<float> source) {
            start_copy(token_address(stage, index) + quad * sizeof(Quad), source.start);
        };
        const int lane = lane_id();
#pragma unroll
        for (int i = 0; i < KEY_QUADS; i += WARP) {
            if (i + lane >= KEY_QUADS) break;
            copy(i + lane, query + (i + lane) * QUAD);
            copy(KEY_QUADS + i + lane, query + key_channels(p) + (i + lane) * QUAD);
        }
        if (lane == SLAB_QUADS) copy(2 * KEY_QUADS + lane, row + channels(p) + own_head() * QUAD);
        if (lane < SLAB_QUADS && in_memory(lane))
            copy(2 * KEY_QUADS + lane, value + slab_start() + lane * QUAD);
    }
    close_copy_group();
}

// The key lanes' total of `sums[key_lane()]`. Each round halves the sums that a lane looks after.
template <int COUNT> INLINE float own_total(const float (&sums)[COUNT]) {
    if constexpr (COUNT == 1) return sums[0];
    else {
        constexpr int HALF = COUNT / 2;
        const bool upper = key_lane() & HALF;
        float kept[HALF];
#pragma unroll
        for (int i = 0; i < HALF; i++) {
            const float low = sums[i], high = sums[i + HALF];
            const float theirs = __shfl_xor_sync(ALL_LANES, upper ? low : high, HALF * WARP_QUADS);
            kept[i] = (upper ? high : low) + theirs;
        }
        return own_total(kept);
    }
}

// A thread's part of a slab. Columns past the memory's last hold anything, and are never stored.
struct Slab {
    Quad lines[OWN_KEY_QUADS][QUAD] = {};

    INLINE void start_loading(const Recurring &p, int table) {
        locate_lines(p, table);
        __syncthreads();  // the lines are located
        each_quad_of_lines(p, [](unsigned own, Global<float> at) { start_copy(own, at.start); });
        close_copy_group();
    }

    // The first stages of tokens have been fetched in between.
    INLINE void finish_loading() {
        await_copies<STAGES_AHEAD>();
        __syncthreads();  // the slab is in
        each_line([](Quad &line, unsigned address) { line = shared<Quad>(address); });
    }

    INLINE void save(const Recurring &p, int table) {
        __syncthreads();  // the stages, and the slab's last passage, are done with
        locate_lines(p, table);
        each_line([](Quad &line, unsigned address) { shared<Quad>(address) = line; });
        __syncthreads();  // the slab is whole
        each_quad_of_lines(p, [](unsigned own, Global<float> at) {
            at.store(0, shared<Quad>(own));
        });
    }

    // Returns this lane's part of the token's result.
    INLINE Quad take(const Token &token, float skip) {
        Quad head = token.head, value = token.value[own_quad()], news = value;
        if (DELTA) {
            Quad recalled = times(token.key);
#pragma unroll
            for (int c = 0; c < QUAD; c++) {
#pragma unroll
                for (int mask = WARP_QUADS; mask < WARP; mask *= 2)
                    recalled[c] += __shfl_xor_sync(ALL_LANES, recalled[c], mask);
                news[c] -= head[DECAY] * recalled[c];
            }
        }
        each_key_quad([&](int i, int key_quad) {
            Quad key = token.key[key_quad];
#pragma unroll
            for (int j = 0; j < QUAD * QUAD; j++) {
                float &item = lines[i][j / QUAD][j % QUAD];
                item = item * head[DECAY] + key[j / QUAD] * (head[STRENGTH] * news[j % QUAD]);
            }
        });
        Quad out = times(token.query);
#pragma unroll
        for (int c = 0; c < QUAD; c++) out[c] += skip * value[c];
        return out;
    }

  private:
    template <class Visit> INLINE void each_line(Visit visit) {
        each_key_quad([&](int i, int key_quad) {
#pragma unroll
            for (int j = 0; j < QUAD; j++)
                visit(lines[i][j], slab_address(key_quad * QUAD + j, own_quad()));
        });
    }

    // This lane's part of M'x.
    INLINE Quad times(const Quad (&x)[KEY_QUADS]) {
        Quad sums = {};
        each_key_quad([&](int i, int key_quad) {
            Quad own = x[key_quad];
#pragma unroll
            for (int j = 0; j < QUAD * QUAD; j++)
                sums[j % QUAD] += own[j / QUAD] * lines[i][j / QUAD][j % QUAD];
        });
        return sums;
    }
};

// The first STAGES_AHEAD stages have been fetched.
INLINE void advance(const Recurring &p, Slab &slab, int first, int end, float skip) {
    for (int stage = 0, token = first; token < end; stage++, token += STAGE_TOKENS) {
        await_copies<STAGES_AHEAD - 1>();
        __syncthreads();  // this stage is in, and the last one is done with
        fetch(p, first, end, stage + STAGES_AHEAD);
        float sums[STAGE_SUMS] = {};
#pragma unroll
        for (int index = 0; index < STAGE_TOKENS; index++) {
            if (token + index >= end) break;
            Quad out = slab.take(shared<Token>(token_address(stage, index)), skip);
#pragma unroll
            for (int c = 0; c < QUAD; c++) sums[index * QUAD + c] = out[c];
        }
        const float total = own_total(sums);
        const int own_token = token + key_lane() / QUAD;
        const int column = slab_start() + own_quad() * QUAD + key_lane() % QUAD;
        const Index row = Index(own_token) * p.value_heads + own_head();
        if (own_token < end && in_memory(own_quad()))
            p.out.store(row * VALUE_SIZE + column, Half(pack(total, 0)));
    }
}

// Grid: slabs of all value heads, rows.
KERNEL(SCAN_THREADS, 2) scan(const Recurring p) {
    const RowWork row = p.work.own<RowWork>();
    if (row.first_stop == row.end_stop) return;  // padding
    // One lane of a column adds it.
    const float skip = p.skip.given() && key_lane() == 0 ? p.skip.load(own_head()) : 0;
    Slab slab;
    const bool resumes = row.source >= 0;
    if (resumes) slab.start_loading(p, row.source);
    int first = row.first;
    for (int at = row.first_stop; at < row.end_stop; at += STOP_WORDS) {
        const Stop stop = p.tables.load<Stop>(at);
#pragma unroll 1
        for (int stage = 0; stage < STAGES_AHEAD; stage++) fetch(p, first, stop.end, stage);
        if (resumes && at == row.first_stop) slab.finish_loading();
        advance(p, slab, first, stop.end, skip);
        slab.save(p, stop.table);
        first = stop.end;
    }
}
